apiVersion: 1
providers:
  - name: oncegate
    type: file
    options: {path: /etc/grafana/dashboards}
