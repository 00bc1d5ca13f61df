# Needs the Prometheus Operator. Add the labels that your Prometheus selects ServiceMonitors by.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: haltline
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: haltline}
  endpoints:
    - port: http
      path: /metrics
      interval: 15s
      authorization:
        credentials: {name: haltline, key: operator-key}
