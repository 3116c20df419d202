// A shop on either TypeScript SDK. mcp_server.py is its twin.
import { appendFileSync, existsSync, readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import express from "express";
import { z } from "zod";
import { sessions } from "./mcp_sessions.mjs";

const options = JSON.parse(process.argv[2]);
const v2 = options.major === 2;
const modules = v2 ? ["server", "node"] : ["sdk/server/mcp.js", "sdk/server/streamableHttp.js"];
const sdk = Object.assign({}, ...(await Promise.all(modules.map((name) => import(`@modelcontextprotocol/${name}`)))));

const journal = (line) => appendFileSync(options.journal, `${line}\n`);
const say = (text) => ({ content: [{ type: "text", text }] });

async function order(item, context, hold, closeStream) {
  const { signal, _meta, notify = context.sendNotification } = v2 ? context.mcpReq : context;
  const progressToken = _meta?.progressToken;
  const report = async (progress) => {
    if (progressToken === undefined) return;
    // A report that can't be delivered is no reason to drop the order.
    await notify({ method: "notifications/progress", params: { progressToken, progress, total: 2 } })
      .catch(console.error);
  };
  journal(`start ${item}`);
  await report(1);
  if (closeStream) {
    await sleep(100); // so that the client has an event's id to resume from
    (v2 ? context.http?.closeSSE : context.closeSSEStream)?.();
  }
  while (hold && !signal.aborted && !existsSync(options.release)) await sleep(10);
  if (signal.aborted) {
    journal(`cancelled ${item}`);
    throw signal.reason;
  }
  await report(2);
  journal(`done ${item}`);
  const number = readFileSync(options.journal, "utf8").match(/^done /gm).length;
  return { ...say(`order ${number}: ${item}`), structuredContent: { number, item } };
}

function shop() {
  const server = new sdk.McpServer({ name: "shop", version: "1" });
  const tool = (name, input, run, outputSchema) => (
    server.registerTool(name, { inputSchema: z.object(input), outputSchema }, run)
  );
  // Version 2 turns input_required into a request of its own in a session.
  async function ask(context, kind, params, what, read) {
    const reply = v2
      ? context.mcpReq.inputResponses?.[what]
      : await server.server[kind === "elicit" ? "elicitInput" : kind](params, { relatedRequestId: context.requestId });
    if (!reply) return sdk.inputRequired({ inputRequests: { [what]: sdk.inputRequired[kind](params) } });
    journal(`start ${what}`);
    return say(read(reply.content));
  }

  const item = z.string();
  const Order = z.object({ number: z.number().int(), item });
  tool("create_order", { item, hold: z.boolean().default(false) }, (the, context) => (
    order(the.item, context, the.hold, false)
  ), Order);
  tool("send_slowly", { item }, (the, context) => order(the.item, context, true, true), Order);
  tool("look_up", { item }, (the) => {
    journal(`look ${the.item}`);
    return say(`found ${the.item}`);
  });
  tool("send_survey", { question: z.string() }, ({ question }, context) => {
    const requestedSchema = { type: "object", properties: { answer: { type: "string" } }, required: ["answer"] };
    return ask(context, "elicit", { message: question, requestedSchema }, "survey", (content) => content.answer);
  });
  tool("send_summary", { text: z.string() }, ({ text }, context) => {
    const messages = [{ role: "user", content: { type: "text", text } }];
    return ask(context, "createMessage", { messages, maxTokens: 10 }, "summary", (content) => content.text);
  });
  return server;
}

// The SDKs' own OAuth routes can't follow the Host.
function oauth(request, response, next) {
  const base = `http://${request.headers.host}`;
  const metadata = "/.well-known/oauth-protected-resource/mcp";
  const document = {
    [metadata]: { resource: `${base}/mcp`, authorization_servers: [base] },
    "/.well-known/oauth-authorization-server": {
      issuer: base,
      authorization_endpoint: `${base}/authorize`,
      token_endpoint: `${base}/token`,
      response_types_supported: ["code"],
      grant_types_supported: ["client_credentials"],
      token_endpoint_auth_methods_supported: ["client_secret_basic"],
    },
    "/token": { access_token: options.token, token_type: "Bearer", expires_in: 3600 },
  }[request.path];
  if (document) return response.json(document);
  if (request.headers.authorization === `Bearer ${options.token}`) return next();
  response.set("WWW-Authenticate", `Bearer resource_metadata="${base}${metadata}"`);
  response.status(401).json({ error: "invalid_token" });
}

const app = express();
if (options.token) app.use(oauth);
app.use(express.json({ limit: "4mb" }));
if (v2) {
  const responseMode = options.json ? "json" : "sse";
  const modern = sdk.toNodeHandler(sdk.createMcpHandler(shop, { legacy: "reject", responseMode }));
  app.all("/mcp", async (request, response, next) => {
    if (await sdk.isLegacyRequest(await sdk.toWebRequest(request, request.body))) return next();
    await modern(request, response, request.body);
  });
}
const Transport = v2 ? sdk.NodeStreamableHTTPServerTransport : sdk.StreamableHTTPServerTransport;
app.all("/mcp", sessions(Transport, shop, options));
app.listen(options.port, "127.0.0.1");
