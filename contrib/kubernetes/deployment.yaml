# A replica. The second pod stands by, and takes over when the first is gone. job.yaml has the secret.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pgsub
spec:
  replicas: 2
  selector:
    matchLabels: { app: pgsub }
  template:
    metadata:
      labels: { app: pgsub }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: pgsub
          image: pgsub:0.3.0
          args: [run, --log-format, json, --metrics, "0.0.0.0:9188"]
          env:
            - name: PGSUB_SOURCE
              valueFrom: { secretKeyRef: { name: pgsub, key: source } }
            - name: PGSUB_TARGET
              valueFrom: { secretKeyRef: { name: pgsub, key: target } }
          ports:
            - { name: metrics, containerPort: 9188 }
          # An unhealthy subscription needs a person, and not a restart. So liveness asks only whether the port is open.
          livenessProbe:
            tcpSocket: { port: metrics }
            initialDelaySeconds: 10
          readinessProbe:
            httpGet: { path: /health, port: metrics }
            timeoutSeconds: 10
          resources:
            requests: { cpu: 500m, memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: spool, mountPath: /tmp }
      volumes:
        - name: spool # for large transactions, until they commit
          emptyDir: {}
