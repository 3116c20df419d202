// A client on either TypeScript SDK. It reads commands as JSON lines, and prints [id, answer] for each.
import { createInterface } from "node:readline";

const options = JSON.parse(process.argv[2]);
const v2 = options.major === 2;
const v1Modules = ["client/index", "client/streamableHttp", "client/auth-extensions", "types"];
const modules = v2 ? ["client"] : v1Modules.map((name) => `sdk/${name}.js`);
const sdk = Object.assign({}, ...(await Promise.all(modules.map((name) => import(`@modelcontextprotocol/${name}`)))));

const mode = { legacy: "legacy", modern: { pin: "2026-07-28" } }[options.revision];
const client = new sdk.Client(
  { name: "tests", version: "1" },
  { capabilities: { elicitation: {}, sampling: {} }, ...(v2 && mode && { versionNegotiation: { mode } }) },
);
client.onerror = (error) => console.error(String(error));
client.setRequestHandler(v2 ? "elicitation/create" : sdk.ElicitRequestSchema, () => (
  { action: "accept", content: { answer: options.elicited } }
));
client.setRequestHandler(v2 ? "sampling/createMessage" : sdk.CreateMessageRequestSchema, () => (
  { role: "assistant", content: { type: "text", text: options.sampled }, model: "fixed" }
));

const stops = new Map();

async function connect() {
  const credentials = { clientId: "tests", clientSecret: "secret", expectedIssuer: options.url };
  const transport = new sdk.StreamableHTTPClientTransport(new URL(`${options.url}/mcp`), {
    requestInit: { headers: options.headers },
    authProvider: options.sign_in ? new sdk.ClientCredentialsProvider(credentials) : undefined,
  });
  await client.connect(transport);
  await tools(); // the SDK checks results only against the schemas it has seen
  return { revision: v2 ? client.getNegotiatedProtocolVersion() : transport.protocolVersion };
}

async function tools() {
  const listed = await client.listTools(undefined, v2 ? { cacheMode: "refresh" } : undefined);
  return { tools: listed.tools.map((tool) => tool.name) };
}

async function call(command) {
  const progress = [];
  stops.set(command.id, new AbortController());
  const params = { name: command.tool, arguments: command.arguments };
  const how = {
    signal: stops.get(command.id).signal,
    timeout: command.timeout === null ? undefined : command.timeout * 1000,
    onprogress: command.progress ? (report) => progress.push(report.progress) : undefined,
  };
  const result = await (v2 ? client.callTool(params, how) : client.callTool(params, undefined, how));
  return {
    texts: result.content.filter((part) => part.type === "text").map((part) => part.text),
    is_error: Boolean(result.isError),
    meta: result._meta ?? {},
    structured: result.structuredContent ?? null,
    progress,
  };
}

async function answer(id, work) {
  const timeout = v2 ? sdk.SdkErrorCode.RequestTimeout : sdk.ErrorCode.RequestTimeout;
  // Both SDKs give an abort the code of a timeout.
  const failure = (error) => (
    { error: String(error), timed_out: error.code === timeout && !stops.get(id)?.signal.aborted }
  );
  console.log(JSON.stringify([id, await work.catch(failure)]));
  stops.delete(id);
}

await answer(0, connect());
for await (const line of createInterface({ input: process.stdin })) {
  const command = JSON.parse(line);
  if (command.do === "stop") stops.get(command.id)?.abort();
  else answer(command.id, { call, tools }[command.do](command));
}
process.exit();
