apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: oncegate
spec:
  jobLabel: app.kubernetes.io/name  # the alerts go by job="oncegate"
  selector:
    matchLabels: {app.kubernetes.io/name: oncegate}
  endpoints:
    - {port: admin, interval: 15s}
