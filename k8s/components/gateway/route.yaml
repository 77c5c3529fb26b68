apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: tokenspool
spec:
  parentRefs: [{name: public}]
  hostnames: [tokenspool.example.com]
  rules:
    - backendRefs: [{name: tokenspool-api, port: 8000}]
      # An answer may wait long in the queue, and a stream lasts as long as its job. Zero means no limit.
      timeouts: {request: 0s}
