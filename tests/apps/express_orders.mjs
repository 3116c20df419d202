// Orders in PostgreSQL, behind examples/express/fence.mjs. tests/apps/django_orders.py is its twin.
import { existsSync, writeFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import express from "express";
import pg from "pg";
import { fenced, settle } from "../../examples/express/fence.mjs";

const pool = new pg.Pool({ connectionString: process.env.DATABASE_URL, max: 220 });

// Says that the request has got here, and waits while the file `stall` exists.
async function stallAt(point, req) {
  if (req.query.stall !== point) return;
  writeFileSync(`at-${req.body.item}`, "");
  while (existsSync("stall")) await sleep(100);
}

async function stall(req, res, next) {
  await stallAt("before", req);
  const end = res.end.bind(res);
  res.end = (...rest) => stallAt("after", req).then(() => end(...rest));
  next();
}

async function order(req, db) {
  const { rows } = await db.query("INSERT INTO orders (item) VALUES ($1) RETURNING id, item", [req.body.item]);
  await stallAt("inside", req);
  if ("fail" in req.query) throw new Error("a bug in the handler");
  return { status: 201, headers: { Location: `/orders/${rows[0].id}` }, body: rows[0] };
}

const app = express();
app.use(express.json());
app.post("/orders", stall, fenced(pool, order));
app.post("/oncegate/settle", settle(pool, process.env.SETTLE_TOKEN, /^\/orders$/));
app.listen(process.env.PORT, "127.0.0.1");
