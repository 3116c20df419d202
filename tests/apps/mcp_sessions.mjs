// Sessions for a server on either TypeScript SDK, which leave them to the app.
import { randomUUID } from "node:crypto";

// Not the SDK's example store, which can misorder the events of one millisecond.
class Events {
  events = [];

  async storeEvent(stream, message) {
    return String(this.events.push({ stream, message }));
  }

  async replayEventsAfter(last, { send }) {
    const wanted = this.events[last - 1].stream;
    for (const [index, { stream, message }] of this.events.entries()) {
      if (index >= Number(last) && stream === wanted && message.jsonrpc) await send(String(index + 1), message);
    }
    return wanted;
  }
}

export function sessions(Transport, newServer, { json, resumable }) {
  const open = new Map();
  return async (request, response) => {
    const id = request.headers["mcp-session-id"];
    let transport = open.get(id);
    if (id && !transport) {
      const error = { code: -32001, message: "Session not found" };
      return response.status(404).json({ jsonrpc: "2.0", id: null, error });
    }
    if (!transport) {
      transport = new Transport({
        sessionIdGenerator: randomUUID,
        onsessioninitialized: (id) => open.set(id, transport),
        onsessionclosed: (id) => open.delete(id),
        enableJsonResponse: json,
        ...(resumable && { eventStore: new Events(), retryInterval: 100 }),
      });
      await newServer().connect(transport);
    }
    await transport.handleRequest(request, response, request.body);
  };
}
