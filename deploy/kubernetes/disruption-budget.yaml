apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: oncegate
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: oncegate}
