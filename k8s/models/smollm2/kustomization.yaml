# To add a model, copy this folder, change the three names, and `kubectl apply -k` it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tokenspool
nameSuffix: -smollm2
labels:
  - pairs: {app.kubernetes.io/instance: smollm2}
    includeSelectors: true
resources: [../../worker]
configMapGenerator:
  - name: tokenspool-model
    # Any other setting of this model's workers goes here too.
    literals:
      - TOKENSPOOL_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
