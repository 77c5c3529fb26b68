# Scales one model's workers on its queued and running jobs, to and from zero. Needs KEDA 2.14 or newer.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [scaling.yaml]
configurations: [references.yaml]
replacements:
  - source:
      kind: ConfigMap
      name: tokenspool-model
      fieldPath: data.TOKENSPOOL_MODEL
    targets:
      - select: {kind: ScaledObject}
        fieldPaths: [spec.triggers.0.metadata.valueLocation]
        options: {delimiter: '"', index: 1}
