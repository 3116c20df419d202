# For the Gateway API. With an Ingress, remove this, and point that at the Service `oncegate`.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: oncegate
spec:
  parentRefs:
    - name: public  # yours
  hostnames: [api.example.com]  # yours
  rules:
    - backendRefs:
        - {name: oncegate, port: 80}
      timeouts:
        request: 0s  # Oncegate has its own, and its answer tells the client whether to retry
