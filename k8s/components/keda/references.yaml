# Tells Kustomize which of KEDA's fields follow a renamed object.
nameReference:
  - kind: Deployment
    fieldSpecs:
      - {kind: ScaledObject, path: spec/scaleTargetRef/name}
  - kind: TriggerAuthentication
    fieldSpecs:
      - {kind: ScaledObject, path: spec/triggers/authenticationRef/name}
