# A fixed set of nodes. Each pod offers its own limits, and work runs in its image.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gcs-node
  namespace: gcs
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: gcs-node
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gcs-node
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Longer than --drain-deadline, so that work is moved with notice before it is killed.
      terminationGracePeriodSeconds: 75
      # The pod's pause process then reaps orphans, whatever the image has.
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: node
          image: gcs-placement:0.1.0
          args: [node, --drain-deadline, "60"]
          env:
            - name: GCS_ADDRESS
              value: gcs.gcs.svc:7420
            - name: GCS_TOKEN
              valueFrom:
                secretKeyRef:
                  name: gcs-node
                  key: token
          resources:
            limits:
              cpu: "4"
              memory: 8Gi
              # nvidia.com/gpu: 1
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: shm
              mountPath: /dev/shm
      volumes:
        # NCCL and data loaders need more than a container's 64 MB.
        - name: shm
          emptyDir:
            medium: Memory
