# A Redis that is run elsewhere. It needs AOF and `noeviction`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tokenspool
resources: [../../base]
components: [../../components/external-redis]
patches:
  - patch: |
      apiVersion: v1
      kind: ConfigMap
      metadata: {name: tokenspool, namespace: tokenspool}
      data:
        TOKENSPOOL_REDIS_URL: rediss://redis.example.com:6379/0
