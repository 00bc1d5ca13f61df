apiVersion: v1
kind: Service
metadata:
  name: haltline
  labels: {app.kubernetes.io/name: haltline}
spec:
  type: ClusterIP
  selector: {app.kubernetes.io/name: haltline}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: haltline
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: haltline}
