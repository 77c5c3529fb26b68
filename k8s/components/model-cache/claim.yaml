apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tokenspool-cache
spec:
  # Workers on several nodes share it, so the storage class must allow that.
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 200Gi}}
