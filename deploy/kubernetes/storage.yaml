# One folder per bundle: v1, v2 and so on. Every replica reads it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: haltline-bundles
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
