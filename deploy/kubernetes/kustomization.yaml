apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - admin-service.yaml
  - disruption-budget.yaml
  - service-monitor.yaml  # needs the Prometheus Operator
  - prometheus-rule.yaml  # likewise
  - network-policy.yaml
  - http-route.yaml  # needs the Gateway API
configMapGenerator:
  - name: oncegate
    files: [oncegate.yaml]
images:
  - name: oncegate
    newName: registry.example.com/oncegate  # where you pushed the Dockerfile's image
    newTag: 0.4.0
