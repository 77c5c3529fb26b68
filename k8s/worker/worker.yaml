apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenspool-worker
  labels: {app.kubernetes.io/name: tokenspool, app.kubernetes.io/component: worker}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tokenspool, app.kubernetes.io/component: worker}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 3600
  template:
    metadata:
      labels: {app.kubernetes.io/name: tokenspool, app.kubernetes.io/component: worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      # Longer than TOKENSPOOL_GRACE_PERIOD. Most jobs are handed over at once.
      terminationGracePeriodSeconds: 60
      containers:
        - name: worker
          image: tokenspool-worker-cpu:0.1.0
          args: [worker]
          envFrom:
            - configMapRef: {name: tokenspool}
            - configMapRef: {name: tokenspool-model}
          env:
            - name: TOKENSPOOL_REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: tokenspool, key: redis-password}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: tokenspool, key: hf-token, optional: true}}
          ports:
            - {name: health, containerPort: 8001}
          # /health answers during the download and the load, and /ready after them.
          startupProbe:
            httpGet: {path: /health, port: health}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /ready, port: health}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: health}
            timeoutSeconds: 10
            failureThreshold: 18
          resources:
            # The disk is for the model in /cache. A pod that asks for none is evicted first from a full node.
            requests: {cpu: "2", memory: 4Gi, ephemeral-storage: 10Gi}
            # The worker fits its threads and its KV cache to these. Without them it would fit the whole node.
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: home, mountPath: /home/tokenspool}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: home, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokenspool-worker
  labels: {app.kubernetes.io/name: tokenspool, app.kubernetes.io/component: worker}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: tokenspool, app.kubernetes.io/component: worker}
