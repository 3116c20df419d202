// @node-idempotency/core with Redis, around node:http and an undici pool.
import http from "node:http";
import { Idempotency } from "@node-idempotency/core";
import { RedisStorageAdapter } from "@node-idempotency/storage-adapter-redis";
import { Pool } from "undici";

const storage = new RedisStorageAdapter({ url: process.env.REDIS });
await storage.connect();
const idempotency = new Idempotency(storage);
const upstream = new Pool(process.env.UPSTREAM);

async function answer(request, body) {
  const { method, url: path, headers } = request;
  const keyed = "idempotency-key" in headers && { method, path, headers, body: JSON.parse(body) };
  const stored = keyed && (await idempotency.onRequest(keyed));
  if (stored) return stored;
  const reply = await upstream.request({ method, path, headers, body });
  const response = { body: await reply.body.text(), additional: { status: reply.statusCode, headers: reply.headers } };
  if (keyed) await idempotency.onResponse(keyed, response);
  return response;
}

http.createServer((request, response) => {
  const chunks = [];
  request.on("data", (chunk) => chunks.push(chunk));
  request.on("end", () => answer(request, Buffer.concat(chunks)).then(
    ({ body, additional }) => response.writeHead(additional.status, additional.headers).end(body),
    () => response.writeHead(500).end(),
  ));
}).listen({ host: "127.0.0.1", port: Number(process.env.PORT), backlog: 4096 });
