apiVersion: v1
kind: Service
metadata:
  name: oncegate
  labels: {app.kubernetes.io/name: oncegate}
spec:
  selector: {app.kubernetes.io/name: oncegate}
  ports:
    - {name: http, port: 80, targetPort: http}
    - {name: admin, port: 8081, targetPort: admin}  # never route an ingress here
