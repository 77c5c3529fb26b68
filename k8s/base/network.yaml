# Nothing may connect to a pod unless another policy allows it. The kubelet's probes are always allowed.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tokenspool-default
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: tokenspool}
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tokenspool-api
  labels: {app.kubernetes.io/name: tokenspool, app.kubernetes.io/component: api}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: tokenspool, app.kubernetes.io/component: api}
  ingress:
    - ports:
        - port: http
