name: train
strategy: STRICT_SPREAD
bundles:
  - resources: {GPU: 2, CPU: 2}
    label_selector: {ray.io/accelerator-type: H100}
    count: 2
fallback_options:
  - name: a100
    bundle_label_selector: {ray.io/accelerator-type: A100}
upgrade: true
grace_period: 2m
job:
  workdir: .
  max_restarts: 5
  stall_timeout: 20m
