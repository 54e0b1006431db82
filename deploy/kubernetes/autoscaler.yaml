# The autoscaler, which runs nodes as pods of its own namespace. Work runs in their image.
apiVersion: v1
kind: ConfigMap
metadata:
  name: gcs-autoscaler
  namespace: gcs
data:
  autoscaler.yaml: |
    provider:
      type: kubernetes
      image: gcs-placement:0.1.0
      namespace: gcs
      # What the namespace's `restricted` standard demands.
      pod:
        spec:
          securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      container:
        securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
    node_types:
      cpu: {resources: {CPU: 4, memory: 8Gi}, max: 4}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gcs-autoscaler
  namespace: gcs
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gcs-autoscaler
  namespace: gcs
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, list, delete]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gcs-autoscaler
  namespace: gcs
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gcs-autoscaler
subjects:
  - kind: ServiceAccount
    name: gcs-autoscaler
    namespace: gcs
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gcs-autoscaler
  namespace: gcs
spec:
  replicas: 1
  # An old pod that was restarted would take the name back from the new one.
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: gcs-autoscaler
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gcs-autoscaler
    spec:
      serviceAccountName: gcs-autoscaler
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: autoscaler
          image: gcs-placement:0.1.0
          args: [autoscaler, --config, /etc/gcs/autoscaler.yaml]
          env:
            - name: GCS_ADDRESS
              value: gcs.gcs.svc:7420
            - name: GCS_TOKEN
              valueFrom:
                secretKeyRef:
                  name: gcs-autoscaler
                  key: token
            - name: GCS_NODE_TOKEN
              valueFrom:
                secretKeyRef:
                  name: gcs-node
                  key: token
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: config
              mountPath: /etc/gcs
      volumes:
        - name: config
          configMap:
            name: gcs-autoscaler
