// Checks the custom resources on standard input, a JSON list, against schemas that are made from their published CRDs.
import { readFileSync } from "node:fs";

const PACKAGES = { "gateway.networking.k8s.io/v1": "gateway-api", "monitoring.coreos.com/v1": "prometheus-operator" };

for (const resource of JSON.parse(readFileSync(0))) {
  const { apiVersion, kind } = resource;
  const model = (await import(`@kubernetes-models/${PACKAGES[apiVersion]}/${apiVersion}/${kind}`))[kind];
  new model(resource).validate();
  console.log(kind);
}
