// Orders in PostgreSQL, behind examples/express/fence.mjs.
import { existsSync, writeFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import express from "express";
import pg from "pg";

const { fence } = await import(process.env.FENCE);
const pool = new pg.Pool({ connectionString: process.env.DATABASE_URL, max: 220 });
const { fenced, settle, afterCommit } = fence(pool, process.env.SETTLE_TOKEN, /^\/orders$/);
pool.on("connect", (db) => db.on("error", () => {})); // a lost connection must not end the process
const ownPool = new pg.Pool({ connectionString: process.env.DATABASE_URL });
const INSERT = "INSERT INTO orders (item) VALUES ($1) RETURNING id";

async function stallAt(point, req) {
  if (req.query.stall !== point) return;
  writeFileSync(`at-${req.body.item}`, "");
  while (existsSync("stall")) await sleep(100);
}

async function stall(req, res, next) {
  await stallAt("before", req);
  const end = res.end.bind(res);
  if (req.query.stall === "after") res.end = (...rest) => stallAt("after", req).then(() => end(...rest));
  next();
}

async function transaction(work) {
  const db = await pool.connect();
  try {
    await db.query("BEGIN");
    const result = await work(db);
    await db.query("COMMIT");
    return result;
  } catch (error) {
    await db.query("ROLLBACK");
    throw error;
  } finally {
    db.release();
  }
}

async function place(db, req, suffix = "") {
  const { rows } = await db.query(INSERT, [req.body.item + suffix]);
  await stallAt("inside", req);
  return rows[0].id;
}

const addAnn = (db) => db.query("INSERT INTO customers VALUES ('ann')");
const placed = (res, id) =>
  res.status(201).location(`/orders/${id}`).cookie("a", "1").cookie("b", "2").json({ id, item: res.req.body.item });

const handlers = {
  async plain(req, res) {
    placed(res, await transaction((db) => place(db, req)));
  },
  async bare(req, res) {
    placed(res, await place(pool, req));
  },
  async rollback(req, res) {
    await transaction((db) => place(db, req, "-lost").then(() => addAnn(db))).catch(() => {});
    await stallAt("between", req);
    placed(res, await place(pool, req));
  },
  async early(req, res) {
    await transaction((db) => place(db, req, "-first"));
    await stallAt("between", req);
    await handlers.plain(req, res);
  },
  nested: (req, res) =>
    transaction(async (db) => {
      await db.query("SAVEPOINT one");
      await place(db, req, "-lost");
      await addAnn(db).catch(() => db.query("ROLLBACK TO SAVEPOINT one"));
      placed(res, await place(db, req));
    }),
  async strict(req, res) {
    const isolate = (db) => db.query("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE");
    placed(res, await transaction((db) => isolate(db).then(() => place(db, req))));
  },
  aside: (req, res) =>
    transaction(async (db) => {
      await db.query("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ");
      const id = await place(db, req);
      await place(pool, req, "-first");
      placed(res, id);
    }),
  // With callbacks, which pg calls as the request that opened the connection.
  function(req, res, next) {
    pool.query("SELECT 1", (error) => {
      if (error) return next(error);
      pool.query("SELECT place($1) AS id", [req.body.item], (error, result) =>
        error ? next(error) : placed(res, result.rows[0].id),
      );
    });
  },
  stubborn: (req, res) => handlers.plain(req, res).catch(() => handlers.bare(req, res)),
  conflict: (req, res) => addAnn(pool).catch(() => res.writeHead(409, { "Content-Type": "application/json" }).end("{}")),
  async dry(req, res) {
    await transaction((db) => place(db, req).then(() => Promise.reject())).catch(() => res.json({}));
  },
  async refused(req, res) {
    await pool.query("SELECT count(*) FROM customers");
    res.status(403).json({});
  },
  async forbidden(req, res) {
    await place(pool, req);
    res.status(403).json({});
  },
  bug: (req) => transaction((db) => place(db, req).then(() => Promise.reject(new Error("a bug in the handler")))),
  late_bug: (req) => place(pool, req).then(() => Promise.reject(new Error("a bug in the handler"))),
  uncommittable: (req, res) =>
    transaction(async (db) => {
      await db.query("INSERT INTO coupons VALUES ('used')");
      placed(res, await place(db, req));
    }).catch(() => {}),
  async elsewhere(req, res) {
    placed(res, await place(ownPool, req));
  },
  async reconnect(req, res) {
    const lose = (db) => place(db, req, "-lost");
    await transaction((db) => lose(db).then(() => stallAt("between", req)).then(() => lose(db))).catch(() => {});
    await handlers.bare(req, res);
  },
  async job(req, res) {
    const id = await place(pool, req);
    afterCommit(() => writeFileSync(`job-${req.body.item}`, ""));
    await stallAt("between", req);
    req.body.item === "fails" ? res.sendStatus(500) : placed(res, id);
  },
  async tenant(req, res) {
    const db = await pool.connect();
    await db.query("SELECT set_config('shop.tenant', $1, false)", [req.body.item]);
    await db.query("BEGIN ISOLATION LEVEL REPEATABLE READ");
    const { rows } = await db.query("SELECT place(current_setting('shop.tenant')) AS id");
    await db.query("COMMIT").finally(() => db.release());
    placed(res, rows[0].id);
  },
  // It sends all of these at once, and waits only for the last.
  async by_hand(req, res) {
    const db = await pool.connect();
    const { item } = req.body;
    const queries = [["BEGIN"], [INSERT, [`${item}-lost`]], ["ROLLBACK"], ["BEGIN"], [INSERT, [item]], ["commit;"]];
    const results = await Promise.all(queries.map((query) => db.query(...query))).finally(() => db.release());
    placed(res, results[4].rows[0].id);
  },
  async script(req, res) {
    await pool.query(`BEGIN; SELECT place(${pg.escapeLiteral(req.body.item)}); COMMIT`);
    placed(res, 0);
  },
  async hushed(req, res) {
    await pool.query(`BEGIN; SELECT place(${pg.escapeLiteral(req.body.item)}); COMMIT`).catch(() => {});
    placed(res, 0);
  },
  async driver(req, res) {
    const db = await pool.connect();
    const query = new pg.Query(INSERT, [req.body.item]);
    await new Promise((done, fail) => db.query(query).on("end", done).on("error", fail)).finally(() => db.release());
    placed(res, 0);
  },
};

const app = express();
app.use(express.json(), stall, fenced);
app.post("/orders", (req, res, next) => handlers[req.query.how ?? "plain"](req, res, next));
app.post("/oncegate/settle", settle);
app.listen(process.env.PORT, "127.0.0.1");
