# It takes a network plugin that enforces policies. Check the labels and ports that are marked "yours".
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: oncegate
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: oncegate}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
    # The admin port is only for Prometheus. Probes and `kubectl port-forward` are not subject to policies.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}  # yours
          podSelector:
            matchLabels: {app.kubernetes.io/name: prometheus}
      ports: [{port: admin}]
---
# A request that goes round the gateway is not protected, so only the gateway may reach the API.
# If Prometheus scrapes the API on another port, add that.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: api-only-through-oncegate
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: api}  # yours
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: oncegate}
      ports: [{port: 3000}]  # yours
