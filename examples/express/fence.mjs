// An Oncegate fence for Express 5 on PostgreSQL, with a `pg` pool. `oncegate example fence-table` prints its table.
// It was tested with Express 5.3 and pg 8.23, on Node 20.
//
//   const { fenced, settle, afterCommit } = fence(pool, process.env.SETTLE_TOKEN, /^\/orders(\/|$)/i);
//   app.use(express.json(), fenced); // after whatever reads the body, and before whatever writes to the database
//   app.post("/oncegate/settle", settle);
//
// The last argument must match only paths whose handlers do all their work through that pool. A keyed request is one
// transaction, with the attempt's row and the response. The handler's own become savepoints. A query is known by its
// async context, so wrap each job for a queue that requests share, such as p-queue's, in AsyncResource.bind().
// Send a job to another process with afterCommit(() => ...). Give the pattern the flag i, since Express ignores case.
import { AsyncLocalStorage } from "node:async_hooks";
import { createHash, timingSafeEqual } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";

const INSERT = "INSERT INTO oncegate_attempts (id, acted) VALUES ($1, $2) ON CONFLICT DO NOTHING";
// An UPDATE would take read locks under SERIALIZABLE, and make unrelated requests fail each other.
const SAVE = "INSERT INTO oncegate_attempts (id, acted) VALUES ($1, true) ON CONFLICT (id) DO UPDATE SET response = $2";
const WROTE = `SELECT 1 FROM pg_locks WHERE pid = pg_backend_pid() AND mode != 'AccessShareLock'
  AND relation::regclass::text NOT LIKE '%oncegate_attempts%'`;
// The gateway releases a key after these, so they must leave no work behind. Nor may a 5xx.
const ROLLED_BACK = [401, 403, 405, 411, 412, 413, 414, 415, 419, 421, 425, 426, 428, 429, 431];
const SHUT_OUT = { status: 409, headers: { "Oncegate-Outcome": "unknown" } };
const QUOTED = /'[^']*'|--[^\n]*|\/\*.*?\*\/|(\$\w*\$).*?\1/gs;
const SESSION_LOCK = /advisory_(un)?lock/i;
const CONTROL = /(?:^|; ?)(BEGIN|START|SET TRANSACTION|COMMIT|END|ABORT|ROLLBACK(?! TO)|PREPARE TRANSACTION)\b/;

class Attempt {
  queue = Promise.resolve();
  inside = null; // the handler's client that has a transaction open
  hooks = [];
  sent = []; // what the handler has had the database do

  constructor(id, db) {
    Object.assign(this, { id, db });
  }

  async begin(isolation = "") {
    await this.db.query(`BEGIN ${isolation}`);
    this.open = (await this.db.query(INSERT, [this.id, true])).rowCount > 0; // not if it has been settled
  }

  // The request fails even if its handler catches this, since a part of its work would be missing.
  refuse(need) {
    throw (this.refusal = new Error(`The fence needs ${need}`));
  }

  async send(...args) {
    const result = await this.db.query(...args);
    this.sent.push(args);
    return result;
  }

  // What the handler takes for a client of the pool.
  client() {
    const inTurn = (work) => {
      const result = this.queue.then(work);
      this.queue = result.catch(() => {});
      return result;
    };
    const query = (...args) => {
      if (args[0].submit) this.refuse("plain queries, and no cursors or streams");
      const callback = typeof args.at(-1) === "function" && args.pop();
      const result = inTurn(() => this.run(client, args));
      return callback ? void result.then((value) => callback(null, value), callback) : result;
    };
    const release = () => void inTurn(() => this.inside === client && this.run(client, ["ROLLBACK"])).catch(() => {});
    const client = { query, release, on: () => client, once: () => client, removeListener: () => client };
    return client;
  }

  async run(client, args) {
    if (!this.open) throw new Error("The fence needs a request's work to be done by the time that it has responded");
    const sql = (args[0].text ?? args[0]).replace(QUOTED, " ").replace(/\s+/g, " ").replace(/^ |[; ]+$/g, "").toUpperCase();
    const [, control] = CONTROL.exec(sql) ?? [];
    if (control && /;|^PREPARE|CHAIN/.test(sql)) this.refuse("BEGIN, COMMIT and ROLLBACK sent alone");
    if (this.inside && this.inside !== client && !/^SELECT .*FROM [\w."]+(?![\w."]* ?\()/.test(sql)) {
      this.refuse("one transaction at a time, and no write beside it");
    }
    if (/^(BEGIN|START|SET)/.test(control)) return this.nest(client, /ISOLATION LEVEL \w+( READ| \w*COMMITTED)?/.exec(sql));
    if (control && !this.inside) return { rows: [] };
    if (control) return this.unnest(/^(COMMIT|END)/.test(control));
    if (this.inside) return this.send(...args);
    await this.nest(client); // so that the handler can catch this statement's error and go on
    return this.send(...args).finally(() => this.unnest(true));
  }

  async nest(client, isolation) {
    if (isolation) {
      // Only a new transaction can have another level.
      if ((await this.db.query(WROTE)).rowCount) this.refuse("the isolation level before any write");
      await this.db.query("ROLLBACK");
      await this.begin(isolation[0]);
      if (!this.open) throw new Error("Oncegate has settled this attempt");
      // The rollback has undone any setting, such as a tenant's search_path. Only a session's locks outlast it.
      for (const args of this.sent) if (!SESSION_LOCK.test(args[0].text ?? args[0])) await this.db.query(...args);
    }
    const begun = this.inside ? { rows: [] } : await this.send("SAVEPOINT handler");
    this.inside = client;
    return begun;
  }

  unnest(keep) {
    this.inside = null;
    const undo = () => this.send("ROLLBACK TO handler").then(() => this.send("RELEASE handler"));
    return keep ? this.send("RELEASE handler").catch(undo) : undo(); // one that has failed can only roll back
  }

  async finish(response) {
    // A handler may respond inside its transaction, or before its last query has come back.
    for (let waits = 0, queue; queue !== this.queue || (this.inside && waits++ < 1000); ) {
      await (queue = this.queue);
      if (this.inside) await sleep(5);
    }
    const { status, headers, body } = response;
    const open = this.open;
    this.open = false;
    if (this.inside && open) throw new Error("The fence needs the handler to end its transaction");
    if (!open || status >= 500 || ROLLED_BACK.includes(status)) {
      await this.db.query("ROLLBACK");
      return open ? response : SHUT_OUT;
    }
    if (this.refusal) throw this.refusal;
    const lines = Object.entries(headers).flatMap(([name, values]) => [values].flat().map((one) => `${name}: ${one}`));
    await this.db.query(SAVE, [this.id, JSON.stringify({ status, headers: lines, body_base64: body.toString("base64") })]);
    await this.db.query("COMMIT");
    this.committed = true;
    return response;
  }
}

// Keeps a response back. When it has ended, sends what `decide` makes of it.
function hold(res, decide) {
  const { writeHead, write, end } = res;
  const chunks = [];
  let state = "open";
  res.writeHead = (status, ...rest) => {
    if (state === "decided") return writeHead.call(res, status, ...rest);
    return res.status(status).setHeaders(new Map(Object.entries(rest.find((one) => typeof one === "object") ?? {})));
  };
  const collect = (res.write = (...args) => {
    if (state === "decided") return write.apply(res, args);
    if (typeof args.at(-1) === "function") process.nextTick(args.pop());
    if (args[0] && state === "open") chunks.push(Buffer.from(args[0], args[1]));
    return true;
  });
  res.end = (...args) => {
    if (state !== "open") return res;
    collect(...args);
    state = "ended";
    res.writeHead(res.statusCode); // some middleware adds its cookies only now
    const headers = Object.fromEntries(res.getRawHeaderNames().map((name) => [name, res.getHeader(name)]));
    decide({ status: res.statusCode, headers, body: Buffer.concat(chunks) }).then(({ status, headers, body }) => {
      state = "decided";
      for (const name of res.getHeaderNames()) res.removeHeader(name);
      end.call(res.status(status).setHeaders(new Map(Object.entries(headers))), body);
    }).catch((error) => res.destroy(error));
    return res;
  };
}

export function fence(pool, token, fencedPaths) {
  const current = new AsyncLocalStorage();
  const connect = pool.connect.bind(pool);
  pool.connect = (callback) => {
    const attempt = current.getStore();
    if (!attempt || attempt.over) return connect(callback);
    const client = attempt.client();
    return callback ? process.nextTick(callback, null, client, client.release) : Promise.resolve(client);
  };

  async function fenced(req, res, next) {
    const id = req.get("Oncegate-Attempt");
    if (!id) return current.run(undefined, next);
    const attempt = new Attempt(id, await connect());
    const ignore = () => {}; // a lost connection also fails the next query, and must not end the process
    attempt.db.on("error", ignore);
    const letGo = (error) => {
      Object.assign(attempt, { open: false, over: true });
      attempt.db.off("error", ignore).release(error); // after an error, closing the connection rolls back
    };
    await attempt.begin().catch((error) => (letGo(error), Promise.reject(error)));
    hold(res, async (response) => {
      const { status, headers, body } = await attempt.finish(response).then(
        (result) => (letGo(), result),
        (error) => (letGo(error), console.error(error), { status: 500 }),
      );
      if (attempt.committed) for (const hook of attempt.hooks) await (async () => hook())().catch(console.error);
      // A success that has not used the transaction has gone round it. With no echo, the gateway stops trusting us.
      const escaped = status < 300 && status !== 202 && !attempt.sent.length && !res.hasHeader("Oncegate-Outcome");
      return { status, headers: escaped ? headers : { ...headers, "Oncegate-Attempt": id }, body };
    });
    attempt.open ? current.run(attempt, next) : res.end();
  }

  async function settle(req, res) {
    const digest = (text) => createHash("sha256").update(text).digest();
    if (!token || !timingSafeEqual(digest(req.get("Authorization") ?? ""), digest(`Bearer ${token}`))) {
      return res.sendStatus(401);
    }
    const { attempt, path } = req.body;
    if (!fencedPaths.test(path)) return res.sendStatus(404);
    await pool.query(INSERT, [attempt, false]); // this waits for an open transaction, and shuts out a late one
    const { rows } = await pool.query("SELECT acted, response FROM oncegate_attempts WHERE id = $1", [attempt]);
    res.json({ attempt, acted: rows[0].acted, ...rows[0].response });
  }

  // Calls `hook` once the request's work has been committed. With no key that is at once, so commit first.
  function afterCommit(hook) {
    const attempt = current.getStore();
    if (attempt && !attempt.committed) attempt.hooks.push(hook);
    else hook();
  }

  return { fenced, settle, afterCommit };
}
