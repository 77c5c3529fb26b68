# Leaves out the built-in Redis. Set TOKENSPOOL_REDIS_URL in your overlay; the password stays in the Secret.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {labelSelector: app.kubernetes.io/component=redis}
    patch: |
      $patch: delete
      apiVersion: v1
      kind: Any
      metadata: {name: any}
