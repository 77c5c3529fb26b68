# Keeps downloads and compiled kernels on a volume, so that a new worker starts sooner.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [claim.yaml]
patches:
  - target: {kind: Deployment, labelSelector: app.kubernetes.io/component=worker}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        template:
          spec:
            containers:
              - name: worker
                resources:
                  requests: {ephemeral-storage: 1Gi}
            volumes:
              - name: cache
                emptyDir: null
                persistentVolumeClaim: {claimName: tokenspool-cache}
