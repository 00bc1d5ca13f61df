apiVersion: 1
providers:
  - name: haltline
    folder: Haltline
    type: file
    options:
      path: /etc/grafana/dashboards
