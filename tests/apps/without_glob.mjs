// MCP's conformance suite imports `globSync`, which Debian's Node 20 lacks. Its server scenarios never call it.
import { register } from "node:module";
import { isMainThread } from "node:worker_threads";

if (isMainThread) register(import.meta.url);

export function resolve(specifier, context, next) {
  if (specifier !== "fs" || !context.parentURL.includes("/conformance/dist/")) return next(specifier, context);
  return { url: 'data:text/javascript,export * from "node:fs"; export const globSync = null;', shortCircuit: true };
}
