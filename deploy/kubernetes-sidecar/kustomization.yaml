# The gateway in the API's own pods. Fill in ../kubernetes first, and then the API's container in api.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
bases: [../kubernetes]
patchesStrategicMerge: [api.yaml]
