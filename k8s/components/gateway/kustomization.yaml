# Publishes the API through the Gateway API. Patch the host and the Gateway, which holds the certificate, in your overlay.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [route.yaml]
