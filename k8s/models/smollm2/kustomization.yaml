# To add a model, copy this folder, change the three names, and `kubectl apply -k` it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tokenspool
nameSuffix: -smollm2
labels:
  - pairs: {app.kubernetes.io/instance: smollm2}
    includeSelectors: true
resources: [../../worker]
patches:
  - target: {kind: Deployment}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: TOKENSPOOL_MODEL, value: HuggingFaceTB/SmolLM2-360M-Instruct}
