apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: tokenspool
  annotations:
    # Tokens must pass as they come, a plain answer may wait long in the queue, and batch files are large.
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-body-size: 210m
spec:
  ingressClassName: nginx
  tls:
    - {hosts: [tokenspool.example.com], secretName: tokenspool-tls}
  rules:
    - host: tokenspool.example.com
      http:
        paths:
          - path: /
            pathType: Prefix
            backend: {service: {name: tokenspool-api, port: {name: http}}}
