apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: tokenspool-worker
spec:
  scaleTargetRef: {name: tokenspool-worker}
  minReplicaCount: 0
  maxReplicaCount: 4
  pollingInterval: 5
  cooldownPeriod: 600
  triggers:
    - type: metrics-api
      metadata:
        url: http://tokenspool-api.tokenspool.svc:8000/metrics
        format: prometheus
        valueLocation: tokenspool_jobs_active{model="MODEL"}
        # Jobs for each worker. Keep it equal to the workers' `slots`.
        targetValue: "32"
        activationTargetValue: "0"
        authMode: bearer
      authenticationRef: {name: tokenspool-metrics}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: tokenspool-metrics
spec:
  secretTargetRef:
    - {parameter: token, name: tokenspool, key: metrics-key}
