# One move. A pod that fails for a passing reason is followed by another, which goes on where that one was.
#   kubectl create secret generic pgsub --from-literal=source=postgresql://... --from-literal=target=postgresql://...
apiVersion: batch/v1
kind: Job
metadata:
  name: pgsub-migrate
spec:
  backoffLimit: 6
  podFailurePolicy:
    rules:
      - action: FailJob # wrong usage, or a person is needed
        onExitCodes: { containerName: pgsub, operator: In, values: [2, 3] }
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 90 # to lift a fence
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: pgsub
          image: pgsub:0.3.0
          # Take --rehearse away for the real move.
          args: [migrate, --rehearse, --yes, --log-format, json, --metrics, "0.0.0.0:9188"]
          env:
            - name: PGSUB_SOURCE
              valueFrom: { secretKeyRef: { name: pgsub, key: source } }
            - name: PGSUB_TARGET
              valueFrom: { secretKeyRef: { name: pgsub, key: target } }
          ports:
            - { name: metrics, containerPort: 9188 }
          # There is no liveness probe, since a restart must not interrupt a cutover.
          readinessProbe:
            httpGet: { path: /health, port: metrics }
            timeoutSeconds: 10
          resources:
            requests: { cpu: "1", memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: spool, mountPath: /tmp }
      volumes:
        - name: spool # for large transactions, until they commit
          emptyDir: {}
