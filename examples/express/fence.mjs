// An Oncegate fence for Express 5 on PostgreSQL, with a `pg` pool. Its table is in fence.sql.
//
//   app.use(express.json());
//   app.post("/orders", fenced(pool, async (req, db) => ({ status: 201, body: await placeOrder(db, req.body) })));
//   app.post("/oncegate/settle", settle(pool, process.env.SETTLE_TOKEN, /^\/orders$/));
//
// The last argument must match only paths whose handlers are fenced. A handler does all its work through `db`.
import { createHash, timingSafeEqual } from "node:crypto";

const INSERT = "INSERT INTO oncegate_attempts (id, acted) VALUES ($1, $2) ON CONFLICT DO NOTHING";

export const fenced = (pool, handler) => async (req, res) => {
  const attempt = req.get("Oncegate-Attempt");
  const db = await pool.connect();
  const ignore = () => {}; // a lost connection also fails the next query, and must not end the process
  db.on("error", ignore);
  let response = { status: 409, headers: { "Oncegate-Outcome": "unknown" } }; // if it has been settled already
  let ended = false;
  try {
    await db.query("BEGIN");
    if (!attempt || (await db.query(INSERT, [attempt, true])).rowCount) {
      const { status, headers, body } = await handler(req, db);
      response = { status, headers: { "Content-Type": "application/json; charset=utf-8", ...headers } };
      response.body = JSON.stringify(body);
      const saved = { ...response, headers: Object.entries(response.headers).map((pair) => pair.join(": ")) };
      await db.query("UPDATE oncegate_attempts SET response = $1 WHERE id = $2", [JSON.stringify(saved), attempt]);
    }
    await db.query(response.status >= 500 || [401, 403, 429].includes(response.status) ? "ROLLBACK" : "COMMIT");
    ended = true;
  } finally {
    db.off("error", ignore).release(!ended); // after an error, closing the connection rolls back
  }
  if (attempt) res.set("Oncegate-Attempt", attempt);
  res.status(response.status).set(response.headers).end(response.body);
};

const digest = (text) => createHash("sha256").update(text).digest();

export const settle = (pool, token, fencedPaths) => async (req, res) => {
  if (!token || !timingSafeEqual(digest(req.get("Authorization") ?? ""), digest(`Bearer ${token}`))) {
    return res.sendStatus(401);
  }
  const { attempt, path } = req.body;
  if (!fencedPaths.test(path)) return res.sendStatus(404);
  await pool.query(INSERT, [attempt, false]); // this waits for an open transaction, and shuts out a late one
  const { rows } = await pool.query("SELECT acted, response FROM oncegate_attempts WHERE id = $1", [attempt]);
  res.json({ attempt, acted: rows[0].acted, ...rows[0].response });
};
