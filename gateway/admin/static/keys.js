// Looking a key up, and the list of unknown keys. They need the token.

import { $, ask, button, draw, element } from "./dom.js";
import { settle } from "./settle.js";

const BODY_SHOWN = 100_000;
const LIST_EVERY_MS = 2000;
const MEANINGS = {
  in_flight: "in flight: it is running now",
  unknown: "unknown: it may have run",
  completed: "completed: it ran",
  unreadable: "unreadable: it is damaged, or from a newer Oncegate",
};
const time = (text) => text && `${text.replace("T", " ").slice(0, 19)} UTC`;
const labels = (record) => Object.entries(record.labels).map((pair) => pair.join("="));

// Looking up

let lookUps = 0;

async function lookUp(key, id, focus = true) {
  const number = ++lookUps;
  $("found").ariaBusy = true;
  $("found").replaceChildren(element("p", "hint", "Looking…"));
  const parts = await ask("keys", { key, id }).then(
    ({ records }) => (records.length > 1 ? choice(records) : details(records[0])),
    (error) => [element("p", "bad", error.message)],
  );
  if (number !== lookUps) return;
  $("found").ariaBusy = false;
  $("found").replaceChildren(...parts);
  if (focus) $("found").focus();
}

function choice(records) {
  const rows = records.slice(0, 200).map((record) => element("li", "",
    element("span", "", `${record.method} ${record.path}, by caller ${record.caller ?? "not known"}`),
    element("span", "", `${record.state} ${record.status ?? ""}, ${time(record.created)}`),
    button("Show", () => lookUp(record.key, record.id))));
  const heading = `${records.length} records have this key, for different callers or paths`;
  return [element("h3", "", heading + (rows.length < records.length ? ". These are the first 200" : "")), element("ul", "rows", ...rows)];
}

function details(record) {
  const facts = {
    Key: element("code", "", record.key),
    State: MEANINGS[record.state] + (record.settled_by ? `, says the ${record.settled_by}` : ""),
    Status: record.status,
    Request: `${record.method} ${record.path}`,
    Route: record.route,
    Labels: labels(record).join(", "),
    Caller: record.caller,
    "Request id": record.request_id,
    "First seen": time(record.created),
    Expires: time(record.expires),
  };
  const pairs = Object.entries(facts).filter(([, value]) => value);
  const actions = { unknown: ["release", "resolve"], completed: ["release"], unreadable: ["release"] }[record.state] ?? [];
  const change = async (action) => (await act(action, [record])) && lookUp(record.key, record.id, false);
  return [
    element("dl", "facts", ...pairs.flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)])),
    ...response(record),
    element("div", "buttons", ...actions.map((action) => button(`${action[0].toUpperCase()}${action.slice(1)}…`, () => change(action)))),
  ];
}

function response({ response: stored, response_error: error, erased }) {
  const note = (text) => element("p", "hint", text);
  if (erased) return [note("Its response and labels have been erased.")];
  if (!stored) return error ? [element("p", "bad", error)] : [];
  if (!stored.stored) return [note("Its response was not kept: it was too large, or its fence had not saved it.")];
  if (stored.status_only) return [note("Only its status is stored, as under replay: status.")];
  const body = stored.body ?? stored.unzipped_body;
  const text = [...stored.headers.map((header) => header.join(": ")), "", (body ?? "").slice(0, BODY_SHOWN)].join("\n");
  const notes = [
    body === undefined && "The body is not text.",
    stored.unzipped_body && "The body is shown unzipped.",
    body?.length > BODY_SHOWN && `These are the first ${BODY_SHOWN.toLocaleString()} of ${body.length.toLocaleString()} characters.`,
    !(body?.length <= BODY_SHOWN) && "oncegate keys show --json gives all of it.",
  ];
  return [note(notes.filter(Boolean).join(" ")), Object.assign(element("pre", "", text), { tabIndex: 0 })];
}

// The unknown keys

const PAGE = 50;
const selected = new Map(); // by record id, each as it was when it was chosen
let filter = {};
let places = ["start"]; // where each page so far has begun
let page = null;
let listings = 0;
let timer;

async function list() {
  const number = ++listings, started = performance.now();
  clearTimeout(timer);
  const answer = await ask("keys", { ...filter, state: "unknown", after: places.at(-1), limit: PAGE }).catch((error) => error);
  if (number !== listings) return;
  const failed = answer instanceof Error;
  if (!failed && !answer.records.length && places.length > 1) return turn(places.slice(0, -1));
  page = failed ? null : answer;
  $("list-error").textContent = failed ? answer.message : "";
  $("backlog").hidden = failed && answer.status !== 400;
  showList();
  // A long list costs the store more, and so is read less often.
  if (answer.status !== 401) timer = setTimeout(listWhenSeen, LIST_EVERY_MS + 5 * (performance.now() - started));
}

function listWhenSeen() {
  document.hidden ? (timer = setTimeout(listWhenSeen, LIST_EVERY_MS)) : list();
}

function turn(to) {
  places = to;
  return list();
}

function showList() {
  const { records, total, next } = page ?? { records: [], total: 0 };
  const focused = document.activeElement.dataset.record;
  draw("unresolved", records, () => records.map(listRow));
  for (const box of $("unresolved").querySelectorAll("input")) {
    box.checked = selected.has(box.dataset.record);
    if (box.dataset.record === focused) box.focus();
  }
  const chosen = selected.size ? `; ${selected.size.toLocaleString()} selected` : "";
  $("range").textContent = !page ? "" : total ? `${total.toLocaleString()}, oldest first; page ${places.length}${chosen}` : "none";
  $("select-all").textContent = selected.size ? "Select none" : `Select all ${total.toLocaleString()}`;
  $("select-all").disabled = !selected.size && !total;
  $("release").disabled = $("resolve").disabled = !selected.size;
  $("older").disabled = places.length < 2;
  $("newer").disabled = !next;
}

function listRow(record) {
  const box = Object.assign(element("input", ""), { type: "checkbox" });
  box.dataset.record = record.id;
  box.onchange = () => {
    box.checked ? selected.set(record.id, record) : selected.delete(record.id);
    showList();
  };
  const about = [`${record.method} ${record.path}`, record.status && `answered ${record.status}`, ...labels(record), time(record.created)];
  return element("li", "",
    element("label", "", box, element("code", "", record.key)),
    element("span", "hint", about.filter(Boolean).join(" · ")),
    button("Show", () => lookUp(record.key, record.id)));
}

async function selectAll() {
  const had = selected.size;
  selected.clear();
  try {
    for (let after = !had && "start"; after; ) {
      const { records, next } = await ask("keys", { ...filter, state: "unknown", after, limit: 10_000 });
      for (const record of records) selected.set(record.id, record);
      after = next;
    }
  } catch (error) {
    $("list-error").textContent = error.message;
  }
  showList();
}

async function act(action, records) {
  const outcome = await settle(action, records);
  if (!outcome) return false;
  for (const record of records) selected.delete(record.id);
  $("outcome").textContent = outcome;
  $("outcome").focus();
  list();
  return true;
}

function onSubmit(id, action) {
  $(id).onsubmit = (event) => {
    event.preventDefault();
    action();
  };
}

onSubmit("unlock", () => turn(["start"]));
onSubmit("lookup", () => lookUp($("key").value));
onSubmit("filter", () => {
  filter = Object.fromEntries([...new FormData($("filter"))].map(([name, value]) => [name, value.trim()]));
  selected.clear();
  turn(["start"]);
});
$("select-all").onclick = selectAll;
$("older").onclick = () => turn(places.slice(0, -1));
$("newer").onclick = () => turn([...places, page.next]);
for (const action of ["release", "resolve"]) $(action).onclick = () => act(action, [...selected.values()]);
