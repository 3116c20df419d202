"use strict";

// Keys, paths and bodies are written by clients, so all text goes in as text nodes.

const EVERY_MS = 1000;
const BARS = 60;
const GROUPS = {
  executed: ["executed", "released"],
  replayed: ["replayed"],
  passed: ["passed", "client_closed"],
  observed: ["would_execute", "would_replay", "would_reject"],
  refused: [], // every other outcome
  failed: ["outcome_unknown", "outcome_pending", "store_quota", "upstream_unreachable", "upstream_timeout", "store_unavailable", "auth_unavailable", "overloaded", "internal_error"],
};
const STOPPED = ["replayed", "request_in_progress", "response_not_stored", "caller_changed"];

const $ = (id) => document.getElementById(id);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const groupOf = (outcome) => Object.keys(GROUPS).find((group) => GROUPS[group].includes(outcome)) ?? "refused";
const samples = [];
let previous = null;
let token = "";

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function rows(head, body) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  return [row("th", head), ...body.map((cells) => row("td", cells))];
}

function byGroup(routes) {
  const totals = Object.fromEntries(Object.keys(GROUPS).map((group) => [group, 0]));
  for (const route of routes) {
    for (const [outcome, count] of Object.entries(route.outcomes)) totals[groupOf(outcome)] += count;
  }
  return totals;
}

function age(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

function set(id, text, bad = false) {
  $(id).textContent = text.toLocaleString();
  $(id).classList.toggle("bad", bad);
}

function showHealth(status) {
  const troubles = [
    !status.store_up && "The store is down",
    status.stuck_keys > 0 && `An unknown key has waited ${age(status.oldest_unknown)} for a decision`,
    status.unfenced_routes.length > 0 && `A handler is outside the fence of ${status.unfenced_routes.join(", ")}`,
    status.pending_writes > 0 && "Writes are waiting for the store",
    !status.reload_ok && "The last reload failed",
    status.restart_needed && "Some changed settings need a restart",
    status.draining && "The gateway is stopping",
  ].filter(Boolean);
  set("verdict", troubles.join(". ") || "All is well", troubles.length > 0);
  set("version", status.version);
  set("stopped", sum(status.routes.flatMap((route) => STOPPED.map((outcome) => route.outcomes[outcome] ?? 0))));
  set("unknown", status.unknown_keys, status.unknown_keys > 0);
  set("store", `${status.store === "sqlite" ? "SQLite" : "Redis"} ${status.store_up ? "up" : "down"}`, !status.store_up);
  set("in-flight", status.in_flight);
  set("waiting", status.waiting);
  set("pending", status.pending_writes, status.pending_writes > 0);
}

function showChart(status) {
  const now = { at: performance.now(), totals: byGroup(status.routes) };
  if (previous) {
    const seconds = (now.at - previous.at) / 1000;
    // A restart sets the counts back.
    samples.push(Object.keys(GROUPS).map((group) => Math.max(0, now.totals[group] - previous.totals[group]) / seconds));
    samples.splice(0, samples.length - BARS);
  }
  previous = now;
  const peak = Math.max(0, ...samples.map(sum));
  set("scale", `the last minute; peak ${peak.toFixed(peak < 10 ? 1 : 0)}`);
  $("chart").replaceChildren(...samples.flatMap((rates, index) => {
    let y = 100;
    return Object.keys(GROUPS).map((group, part) => {
      const height = (rates[part] / Math.max(peak, 1)) * 100;
      y -= height;
      const bar = document.createElementNS($("chart").namespaceURI, "rect");
      const x = (BARS - samples.length + index) * 10;
      for (const [name, value] of Object.entries({ class: group, x, y, width: 8.5, height })) bar.setAttribute(name, value);
      return bar;
    });
  }));
}

function showRoutes(status) {
  const body = status.routes.map((route) => {
    const totals = byGroup([route]);
    const requests = sum(Object.values(totals));
    const cells = Object.entries(totals).map(([group, count]) => {
      const parts = Object.entries(route.outcomes).filter(([outcome]) => groupOf(outcome) === group);
      const cell = element("span", group === "failed" && count ? "bad" : "", count.toLocaleString());
      return Object.assign(cell, { title: parts.map((part) => part.join(": ")).join("\n") });
    });
    return [route.name, ...cells, requests ? `${((route.overhead / requests) * 1000).toFixed(2)} ms` : "–"];
  });
  $("routes").replaceChildren(...rows(["route", ...Object.keys(GROUPS), "mean time added"], body));
}

async function askKeys(query) {
  const response = await fetch(`keys?${new URLSearchParams(query)}`, { headers: { Authorization: `Bearer ${token}` } });
  const answer = await response.json();
  if (!response.ok) throw new Error(response.status === 401 && token && answer.detail.startsWith("Send") ? "That is not the admin token" : answer.detail);
  return answer;
}

function recordTable(records) {
  const body = records.map((record) => [
    record.key, record.state + (record.resolved_by_operator ? " by an operator" : ""), record.status ?? "",
    `${record.method} ${record.path}`, record.since.replace("T", " ").slice(0, 19), record.request_id, record.id,
  ]);
  const head = ["key", "state", "status", "request", "since (UTC)", "request id", "record id"];
  return element("div", "scroll", element("table", "records", ...rows(head, body)));
}

function responseText({ status, headers, stored, body }) {
  const content = stored ? (body ?? "(a binary body)") : "(too large to keep)";
  return [status, ...headers.map((header) => header.join(": ")), "", content.slice(0, 100_000)].join("\n");
}

async function fill(id, make) {
  try {
    $(id).replaceChildren(...(await make()));
  } catch (error) {
    $(id).replaceChildren(element("p", "bad", error.message));
  }
}

function showUnknown() {
  return fill("unresolved", async () => {
    const { records, more } = await askKeys({ state: "unknown" });
    if (!records.length) return [element("p", "", "No key is unknown.")];
    return [element("h3", "", more ? `${records.length} of the unknown keys` : "Unknown keys"), recordTable(records)];
  });
}

function lookUp() {
  return fill("found", async () => {
    const { records } = await askKeys({ key: $("key").value });
    const { response, response_error: error } = records[0];
    const details = response || error ? [element("pre", "", error ?? responseText(response))] : [];
    return [element("h3", "", "Look-up"), recordTable(records), ...details];
  });
}

async function refresh(unknownBefore) {
  let unknown = unknownBefore;
  try {
    const status = await (await fetch("status", { cache: "no-store", signal: AbortSignal.timeout(5000) })).json();
    showHealth(status);
    showChart(status);
    showRoutes(status);
    unknown = status.unknown_keys;
    if (token && unknown !== unknownBefore) showUnknown();
  } catch {
    set("verdict", "The gateway does not answer; these figures are old", true);
  }
  setTimeout(refresh, EVERY_MS, unknown);
}

for (const [form, action] of [["unlock", showUnknown], ["lookup", lookUp]]) {
  $(form).addEventListener("submit", (event) => {
    event.preventDefault();
    token = $("token").value.trim();
    action();
  });
}
$("legend").append(...Object.keys(GROUPS).map((group) => element("li", group, group)));
refresh(0);
