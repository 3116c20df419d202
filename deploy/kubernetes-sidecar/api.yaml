apiVersion: apps/v1
kind: Deployment
metadata:
  name: oncegate
spec:
  template:
    spec:
      # Kubernetes 1.29 and later start such a container before the gateway, and stop it only after the gateway has
      # drained. As a second ordinary container, the API would stop at once, and leave its running keys unknown.
      initContainers:
        - name: api
          image: registry.example.com/api  # yours, with its env, resources and volumes
          restartPolicy: Always
          # The pod's NetworkPolicy doesn't open this port, so clients can't go round the gateway.
          startupProbe:
            tcpSocket: {port: 3000}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            tcpSocket: {port: 3000}
            periodSeconds: 2
      containers:
        - name: oncegate
          env:
            - {name: ONCEGATE_UPSTREAM, value: "http://127.0.0.1:3000"}
