# Publishes the API through ingress-nginx, which is retired: on a new cluster, use the gateway component.
# Patch the host, the class and the certificate in your overlay.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [ingress.yaml]
