# Reach it with `kubectl -n tokenspool port-forward service/tokenspool-flower 5555`, as `admin` with the admin key.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenspool-flower
  labels: {app.kubernetes.io/name: tokenspool, app.kubernetes.io/component: flower}
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: tokenspool, app.kubernetes.io/component: flower}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tokenspool, app.kubernetes.io/component: flower}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: flower
          image: tokenspool-api:0.1.0
          args: [flower, --host, 0.0.0.0, --port, "5555"]
          envFrom:
            - configMapRef: {name: tokenspool}
          env:
            - name: TOKENSPOOL_REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: tokenspool, key: redis-password}}
            - name: TOKENSPOOL_ADMIN_KEY
              valueFrom: {secretKeyRef: {name: tokenspool, key: admin-key}}
          ports:
            - {name: http, containerPort: 5555}
          readinessProbe:
            httpGet: {path: /healthcheck, port: http}
          resources:
            requests: {cpu: 50m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: tokenspool-flower
  labels: {app.kubernetes.io/name: tokenspool, app.kubernetes.io/component: flower}
spec:
  selector: {app.kubernetes.io/name: tokenspool, app.kubernetes.io/component: flower}
  ports:
    - {name: http, port: 5555, targetPort: http}
