// What the server scenarios of @modelcontextprotocol/conformance ask for.
import { setTimeout as sleep } from "node:timers/promises";
import { createMcpExpressApp } from "@modelcontextprotocol/sdk/server/express.js";
import { Server } from "@modelcontextprotocol/sdk/server/index.js";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";
import * as types from "@modelcontextprotocol/sdk/types.js";
import { sessions } from "./mcp_sessions.mjs";

const PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg==";
const WAV = "UklGRiYAAABXQVZFZm10IBAAAAABAAEAQB8AAIA+AAACABAAZGF0YQIAAAAAAA==";
const string = { type: "string" };
const image = { type: "image", mimeType: "image/png", data: PNG };
const text = (text) => ({ type: "text", text });
const embedded = (uri) => ({ type: "resource", resource: { uri, mimeType: "text/plain", text: "Embedded." } });
const result = (...content) => ({ content });
const fromUser = (...contents) => contents.map((content) => ({ role: "user", content }));

async function notifyEach(extra, method, all) {
  for (const params of all) {
    await extra.sendNotification({ method, params });
    await sleep(50);
  }
  return result(text("Done."));
}

async function elicit(extra, message, properties, required) {
  const params = { message, requestedSchema: { type: "object", properties, required } };
  const reply = await extra.sendRequest({ method: "elicitation/create", params }, types.ElicitResultSchema);
  return result(text(`Elicitation completed: action=${reply.action}, content=${JSON.stringify(reply.content)}`));
}

const tools = {
  test_simple_text: () => result(text("This is a simple text response for testing.")),
  test_image_content: () => result(image),
  test_audio_content: () => result({ type: "audio", mimeType: "audio/wav", data: WAV }),
  test_embedded_resource: () => result(embedded("test://embedded-resource")),
  test_multiple_content_types: () => result(text("Several:"), image, embedded("test://mixed-content-resource")),
  test_error_handling: () => ({ ...result(text("This tool always fails.")), isError: true }),
  json_schema_2020_12_tool: () => result(text("Done.")),
  test_tool_with_logging: (_, extra) => {
    const lines = ["Tool execution started", "Tool processing data", "Tool execution completed"];
    return notifyEach(extra, "notifications/message", lines.map((data) => ({ level: "info", data })));
  },
  test_tool_with_progress: (_, extra) => {
    const progressToken = extra._meta?.progressToken;
    const steps = progressToken === undefined ? [] : [0, 50, 100];
    const reports = steps.map((progress) => ({ progressToken, progress, total: 100 }));
    return notifyEach(extra, "notifications/progress", reports);
  },
  test_reconnection: async (_, extra) => {
    extra.closeSSEStream?.();
    await sleep(100);
    return result(text("Reconnected."));
  },
  test_sampling: async ({ prompt }, extra) => {
    const request = { method: "sampling/createMessage", params: { messages: fromUser(text(prompt)), maxTokens: 100 } };
    const reply = await extra.sendRequest(request, types.CreateMessageResultSchema);
    return result(text(`LLM response: ${reply.content.text}`));
  },
  test_elicitation: ({ message }, extra) => (
    elicit(extra, message, { username: string, email: string }, ["username", "email"])
  ),
  test_elicitation_sep1034_defaults: (_, extra) => elicit(extra, "Defaults", {
    name: { ...string, default: "John Doe" },
    age: { type: "integer", default: 30 },
    score: { type: "number", default: 95.5 },
    status: { ...string, enum: ["active", "inactive", "pending"], default: "active" },
    verified: { type: "boolean", default: true },
  }),
  test_elicitation_sep1330_enums: (_, extra) => {
    const untitled = { ...string, enum: ["option1", "option2", "option3"] };
    const titled = [1, 2, 3].map((number) => ({ const: `value${number}`, title: `Option ${number}` }));
    return elicit(extra, "Enums", {
      untitledSingle: untitled,
      titledSingle: { ...string, oneOf: titled },
      legacyEnum: { ...string, enum: ["opt1", "opt2", "opt3"], enumNames: ["One", "Two", "Three"] },
      untitledMulti: { type: "array", items: untitled },
      titledMulti: { type: "array", items: { anyOf: titled } },
    });
  },
};

const inputs = {
  test_sampling: { properties: { prompt: string }, required: ["prompt"] },
  test_elicitation: { properties: { message: string }, required: ["message"] },
  json_schema_2020_12_tool: {
    $schema: "https://json-schema.org/draft/2020-12/schema",
    $defs: { address: { type: "object", properties: { street: string, city: string } } },
    properties: { name: string, address: { $ref: "#/$defs/address" } },
    additionalProperties: false,
  },
};

const prompts = {
  test_simple_prompt: () => [text("This is a simple prompt for testing.")],
  test_prompt_with_arguments: ({ arg1, arg2 }) => [text(`Prompt with arguments: arg1='${arg1}', arg2='${arg2}'`)],
  test_prompt_with_embedded_resource: ({ resourceUri }) => [embedded(resourceUri), text("Process this.")],
  test_prompt_with_image: () => [image, text("Analyze this.")],
};

const resources = {
  "test://static-text": { mimeType: "text/plain", text: "This is the content of the static text resource." },
  "test://static-binary": { mimeType: "image/png", blob: PNG },
  "test://template/123/data": { mimeType: "application/json", text: '{"id":"123"}' },
};

const list = (all, more) => Object.keys(all).map((name) => ({ name, description: name, ...more?.(name) }));
const handlers = {
  ListTools: () => ({ tools: list(tools, (name) => ({ inputSchema: { type: "object", ...inputs[name] } })) }),
  CallTool: ({ params }, extra) => tools[params.name](params.arguments, extra),
  ListPrompts: () => ({ prompts: list(prompts) }),
  GetPrompt: ({ params }) => ({ messages: fromUser(...prompts[params.name](params.arguments)) }),
  ListResources: () => ({ resources: list(resources, (uri) => ({ uri })) }),
  ReadResource: ({ params: { uri } }) => ({ contents: [{ uri, ...resources[uri] }] }),
  Subscribe: () => ({}),
  Unsubscribe: () => ({}),
  Complete: () => ({ completion: { values: [] } }),
};

function newServer() {
  const capabilities = { tools: {}, prompts: {}, resources: { subscribe: true }, logging: {}, completions: {} };
  const server = new Server({ name: "conformance", version: "1" }, { capabilities });
  for (const name in handlers) server.setRequestHandler(types[`${name}RequestSchema`], handlers[name]);
  return server;
}

// The polling scenario negotiates 2025-11-25 but then names 2025-03-26, for which the SDK would not poll.
function allowPolling(request, _, next) {
  if (request.body?.params?.name === "test_reconnection") {
    request.headers["mcp-protocol-version"] = "2025-11-25";
    request.rawHeaders = Object.entries(request.headers).flat();
  }
  next();
}

createMcpExpressApp()
  .all("/mcp", allowPolling, sessions(StreamableHTTPServerTransport, newServer, { resumable: true }))
  .listen(process.env.PORT, "127.0.0.1");
