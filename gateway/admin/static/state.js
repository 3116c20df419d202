// All that the page knows, and what changes it.
//
// A question to the gateway belongs to an object in the state: a listing, a look-up or a run. Its answer is written
// into that object alone. So once that has been replaced, a late answer changes nothing that is shown.

import { sentence, sum } from "./text.js";

const STATUS_EVERY_MS = 1000;
const KEYS_EVERY_MS = 2000;
const TYPING_MS = 250;
const PAGE = 50;
const AT_ONCE = 6;
// Behind a balancer: how often to ask until the gateway that is shown answers, and when to give it up for another.
const TRIES = 4;
const MISSED_MS = 3000;
const FORGOTTEN_MS = 15_000;
export const CHART_MS = 120_000;
export const GROUPS = {
  executed: ["executed"],
  replayed: ["replayed"],
  released: ["released"],
  passed: ["passed", "client_closed"],
  observed: ["would_execute", "would_replay", "would_reject"],
  refused: [], // every other outcome
  failed: [],
};

export const state = {
  status: null, // the last one that came
  answering: null, // whether the gateway has answered the last question
  bars: [],
  others: [], // { status, at } of the other gateways that answer at this address
  shownBefore: null, // the name of the gateway that the page has had to leave
  token: "",
  typedKey: "",
  lookup: null, // { key, id, records, error }
  listing: null, // { filter, places, page, error, selected, selecting }
  search: null, // { filter, records, examined, over, more, stopped, error, stop }
  typedSearch: {},
  dialog: null, // { number, action, records, response, warning, error, run }
  runs: [], // { action, records, done, unchanged, inDoubt, stopped, over }
};

let draw;
export function update(target = state, changes = {}) {
  Object.assign(target, changes);
  draw();
}

export function start(drawing) {
  draw = drawing;
  draw();
  watchStatus();
}

const pause = (milliseconds) => new Promise((done) => setTimeout(done, milliseconds));
const authorization = () => (/^[!-~]+$/.test(state.token.trim()) ? { Authorization: `Bearer ${state.token.trim()}` } : null);

// Its errors are in plain words. One with `unchanged` is sure to have changed nothing.
export async function ask(path, query, options = {}) {
  const refusal = (message, status) => Object.assign(new Error(message), { status, unchanged: true });
  if (state.status?.keys_on === false) throw refusal("Keys are off until the gateway is started with admin.token.", 401);
  if (!state.token.trim()) throw refusal("Enter the admin token first.", 401);
  if (!authorization()) throw refusal("The token has a character that no token has, such as a curly quote or a space.", 401);
  const url = `${path}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`;
  let response, answer;
  try {
    response = await fetch(url, { headers: authorization(), signal: AbortSignal.timeout(60_000), ...options });
    if (response.ok && options.asLines) return response.body;
    answer = await response.json();
  } catch {
    throw new Error("The gateway did not answer.");
  }
  if (response.ok) return answer;
  if (answer.error === "unauthorized") throw refusal("That is not the admin token.", 401);
  if (answer.error === "store_unavailable") throw refusal(sentence(`The store failed: ${answer.detail}`), 503);
  if (["invalid", "not_found", "ambiguous", "conflict"].includes(answer.error)) throw refusal(sentence(answer.detail), response.status);
  throw new Error(sentence(answer.error === "in_doubt" ? answer.detail : `Something on the way answered ${response.status}`));
}

// Health

// Counts of two gateways must never be mixed, so the page stays with one for as long as that answers.
let shown = null; // { name, started, at }
const isSame = (one, other) => one.name === other.name && one.started === other.started;

export function showGateway(status) {
  shown = { ...status, at: performance.now() };
  update(state, { status, bars: [], shownBefore: null, others: state.others.filter((other) => !isSame(other.status, status)) });
}

// Null if nothing answers, and undefined if only others do.
async function askTheShownGateway() {
  for (let tried = 1; ; tried++) {
    const options = { cache: "no-store", headers: authorization() ?? {}, signal: AbortSignal.timeout(5000) };
    const status = await fetch("status", options).then((response) => (response.ok ? response.json() : null)).catch(() => null);
    const at = performance.now();
    state.others = state.others.filter((other) => other.at > at - FORGOTTEN_MS && !(status && isSame(other.status, status)));
    if (status && shown && !isSame(status, shown) && tried === TRIES && at > shown.at + MISSED_MS) {
      const before = shown.name;
      showGateway(status);
      state.shownBefore = before;
    }
    if (status && isSame(status, (shown ??= status))) return Object.assign(shown, { at }) && status;
    if (status) state.others = [...state.others, { status, at }].sort((one, other) => one.status.name.localeCompare(other.status.name));
    if (tried === TRIES || (!status && !state.others.length)) return status ? undefined : null;
  }
}

async function watchStatus() {
  for (let before = null; ; await pause(STATUS_EVERY_MS)) {
    const status = await askTheShownGateway();
    const now = { at: performance.now(), of: shown, totals: status?.in_flight != null ? totalsOf(status.routes) : null };
    if (status === undefined) {
      update();
      continue;
    }
    const more = before?.of === now.of ? [barBetween(before, now)] : [];
    before = now;
    const bars = [...state.bars, ...more].filter((bar) => bar.to > now.at - CHART_MS);
    update(state, { status: status ?? state.status, answering: Boolean(status), bars });
  }
}

function totalsOf(routes) {
  const totals = Object.fromEntries(Object.keys(GROUPS).map((group) => [group, 0]));
  for (const { outcomes, failed } of routes) {
    for (const [outcome, count] of Object.entries(outcomes)) {
      totals[Object.keys(GROUPS).find((group) => GROUPS[group].includes(outcome)) ?? "refused"] += count;
    }
    totals.failed += sum(Object.values(failed));
  }
  return Object.values(totals);
}

// With no answer, or across a restart, it has no rates.
function barBetween(before, now) {
  const rates = before.totals && now.totals?.map((total, part) => ((total - before.totals[part]) * 1000) / (now.at - before.at));
  return { from: before.at, to: now.at, rates: rates?.every((rate) => rate >= 0) ? rates : null };
}

// Reading keys

// For as long as `subject` is the state's `name`. Only its latest reading counts.
async function keepReading(name, subject, read) {
  const reading = (subject.reading = {});
  while (state[name] === subject && subject.reading === reading) {
    const started = performance.now();
    if (!document.hidden || !subject.wasRead) {
      const changes = await read().catch((error) => ({ error, records: null, page: null }));
      if (subject.reading !== reading) return;
      update(subject, { error: null, wasRead: true, ...changes });
      if ([400, 401].includes(subject.error?.status)) return;
    }
    await pause(KEYS_EVERY_MS + 5 * (performance.now() - started)); // what costs the store more is read less often
  }
}

export function typeToken(token) {
  state.search?.stop.abort();
  update(state, { token, listing: null, search: null, lookup: state.lookup?.error?.status === 401 ? null : state.lookup });
}

export function lookUp(key, id) {
  update(state, { lookup: { key, id } });
  readLookup();
  document.getElementById("found").focus();
}

function readLookup() {
  const { lookup } = state;
  if (lookup) keepReading("lookup", lookup, () => ask("keys", { key: lookup.key, id: lookup.id }));
}

// The list follows what is typed, so what is shown is always what the filter says.
export async function list(filter = {}, typing = false) {
  const listing = { filter, places: ["start"], page: null, selected: new Map(), selecting: null };
  update(state, { listing });
  if (typing) await pause(TYPING_MS);
  if (state.listing === listing) readListing();
}

function unknownKeys({ filter }, after, limit) {
  const wanted = Object.fromEntries(Object.entries(filter).map(([name, value]) => [name, value.trim()]));
  return ask("keys", { ...wanted, state: "unknown", after, limit });
}

async function allUnknown(listing, isWanted) {
  const all = new Map();
  for (let after = "start"; after && isWanted(); ) {
    const { records, next } = await unknownKeys(listing, after, 10_000);
    for (const record of records) all.set(record.id, record);
    after = next;
  }
  return all;
}

function readListing() {
  const { listing } = state;
  if (!listing) return;
  keepReading("listing", listing, async () => {
    let { places, selected } = listing, page;
    while (!(page = await unknownKeys(listing, places.at(-1), PAGE)).records.length && places.length > 1) places = places.slice(0, -1);
    const chosen = [...selected.values()], isIn = (records) => ({ id, revision }) => records.get(id)?.revision === revision;
    const onPage = new Map(page.records.map((record) => [record.id, record]));
    if (!chosen.every(isIn(onPage))) {
      const stillThere = isIn(page.total === onPage.size ? onPage : await allUnknown(listing, () => state.listing === listing));
      for (const record of chosen) if (!stillThere(record) && selected.get(record.id) === record) selected.delete(record.id);
    }
    return { page, places };
  });
}

export function turnTo(places) {
  update(state.listing, { places, page: null });
  readListing();
}

// Each is kept as it was when it was chosen. A change names that revision, so a key that has moved on is left alone.
export function select(record, on) {
  on ? state.listing.selected.set(record.id, record) : state.listing.selected.delete(record.id);
  update(state.listing, { selecting: null });
}

export async function selectAllOrNone() {
  const { listing } = state, selecting = listing.selected.size || listing.selecting ? null : {};
  listing.selected.clear();
  update(listing, { selecting });
  try {
    const selected = selecting && (await allUnknown(listing, () => listing.selecting === selecting));
    if (selecting && listing.selecting === selecting) update(listing, { selected, selecting: null });
  } catch (error) {
    if (listing.selecting === selecting) update(listing, { error, selecting: null });
  }
}

// Changing keys

let dialogs = 0;

export function propose(action, records, response = { status: "200", headers: "", body: "" }) {
  update(state, { dialog: { number: ++dialogs, action, records, response } });
}

// A run belongs to its dialog, and sends nothing more once that has gone.
export function closeDialog(number) {
  if (state.dialog?.number !== number) return;
  if (state.dialog.run) state.dialog.run.stopped = !state.dialog.run.over;
  update(state, { dialog: null });
}

export function typeResponse(changes) {
  update(state.dialog, { response: { ...state.dialog.response, ...changes }, warning: null, error: null });
}

function warningAbout({ status, body }) {
  if (!body.trim()) return ["204", "304"].includes(status) ? null : "The body is empty, so every retry would get no body.";
  try {
    if (/^\s*[[{]/.test(body)) JSON.parse(body);
    return null;
  } catch {
    return "The body begins like JSON, and is not valid. Clients would fail to read it.";
  }
}

export async function carryOut(despiteWarning = false) {
  const { dialog } = state, { action, records, response } = dialog;
  if (dialog.run) return;
  const warning = action !== "release" && !despiteWarning && warningAbout(response);
  if (warning) return update(dialog, { warning });

  const run = { action, records, done: [], unchanged: [], inDoubt: [], over: false };
  dialog.run = run;
  update(state, { runs: [run, ...state.runs.filter((earlier) => !earlier.over || earlier.inDoubt.some(({ now }) => !now))] });
  const headers = response.headers.split("\n").filter((line) => line.trim());
  const body = action === "release" ? null : JSON.stringify({ status: Number(response.status), headers, body: response.body });
  const queue = records.values(), path = `keys/-/${action === "release" ? action : "resolve"}`;
  let failure = null; // which the next key would meet too
  await Promise.all(Array.from({ length: AT_ONCE }, async () => {
    for (const record of queue) {
      if (state.dialog !== dialog || failure) return;
      const { key, id, revision } = record;
      const error = await ask(path, { key, id, revision, replace: action === "correct" }, { method: "POST", body }).then(() => null, (error) => error);
      (!error ? run.done : error.unchanged ? run.unchanged : run.inDoubt).push({ record, error });
      if (error && ![404, 409].includes(error.status)) failure ??= error;
      if (!error?.unchanged || [404, 409].includes(error.status)) state.listing?.selected.delete(id);
      update();
    }
  }));
  run.over = true;
  if (state.dialog === dialog && failure && action !== "release") { // so that the typed response is not lost
    const left = new Set(records);
    for (const { record, error } of [...run.done, ...run.unchanged]) if (!error || [404, 409].includes(error.status)) left.delete(record);
    update(dialog, { run: null, records: [...left], error: failure, warning: null });
  } else if (state.dialog === dialog) {
    closeDialog(dialog.number);
    document.getElementById("outcome").focus();
  }
  update();
  readLookup();
  readListing();
  watchDoubts(run);
}

// A change that the store did not confirm may still land, so each such key is read for as long as its run is shown.
async function watchDoubts(run) {
  while (run.inDoubt.length && state.runs.includes(run)) {
    for (const doubt of run.inDoubt) {
      const { key, id } = doubt.record;
      const found = await ask("keys", { key, id }).catch((error) => (error.status === 404 ? { records: [{ state: "gone" }] } : null));
      if (found) update(doubt, { now: found.records[0] });
    }
    await pause(KEYS_EVERY_MS);
  }
}
