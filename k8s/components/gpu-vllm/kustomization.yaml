# Runs each worker with vLLM on one NVIDIA GPU.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, labelSelector: app.kubernetes.io/component=worker}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        # There may be no spare GPU for a new pod to start on first. Jobs wait in the queue meanwhile.
        strategy:
          rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: tokenspool-worker-vllm:0.1.0
                resources:
                  requests: {cpu: "4", memory: 24Gi, ephemeral-storage: 50Gi}
                  limits: {cpu: null, memory: 24Gi, nvidia.com/gpu: 1}
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
