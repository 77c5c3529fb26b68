# The workers of one model. Each folder under ../models gives this a name and a model.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - worker.yaml
