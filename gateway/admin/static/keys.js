// Looking a key up, the list of unknown keys, and what became of a change. They need the token.

import { Search } from "./search.js";
import { list, lookUp, propose, select, selectAllOrNone, state, turnTo, typeToken, update } from "./state.js";
import { AS_TYPED, html, labelsOf, many, submitting, time, titled } from "./text.js";

const BODY_SHOWN = 100_000;
const RECORDS_SHOWN = 200;
const MEANINGS = {
  in_flight: "in flight: it is running now",
  unknown: "unknown: it may have run",
  completed: "completed: it ran",
  released: "released: its next request runs",
  unreadable: "unreadable: it is damaged, or from a newer Oncegate",
};
const SETTLES = { fence: "its fence is to settle it", lookup: "it is looked up when its client retries" };
const FILTERS = { route: "Route", path: "Path", label: "label=value", status: "Status: 5xx", since: "Since: 15m", until: "Until" };

const show = ({ key, id }) => html`<button onClick=${() => lookUp(key, id)}>Show</button>`;

export function Keys({ status, token, typedKey, lookup, listing, runs, search, typedSearch }) {
  if (status?.keys_on === false) {
    return html`<section id="keys-off"><h2>Keys</h2>
      <p class="hint">To look keys up and settle them here, start the gateway with ${" "}<code>ONCEGATE_ADMIN_TOKEN</code> set to a secret.</p></section>`;
  }
  const listed = listing && listing.error?.status !== 401;
  return html`
    <section>
      <h2>Keys</h2>
      <div class="forms">
        <form onSubmit=${submitting(() => list())}>
          <input id="token" type="password" placeholder="Admin token" aria-label="Admin token" ...${AS_TYPED} value=${token} onInput=${(event) => typeToken(event.target.value)} />
          <button>Show unknown keys</button>
        </form>
        <form onSubmit=${submitting(() => lookUp(typedKey))}>
          <input id="key" placeholder="Idempotency key" aria-label="Idempotency key" ...${AS_TYPED} required value=${typedKey} onInput=${(event) => update(state, { typedKey: event.target.value })} />
          <button>Look up</button>
        </form>
      </div>
      <div id="found" tabindex="-1">${lookup && Found(lookup)}</div>
      <div id="outcome" role="status" tabindex="-1">${runs.map(Run)}</div>
      <p id="list-error" class="bad" role="alert">${listing?.error?.message}</p>
      <div tabindex="-1">${listed && Backlog(listing, status)}</div>
      ${Search({ search, typedSearch })}
    </section>`;
}

function Run({ action, records, done, unchanged, inDoubt, stopped, over }) {
  const left = records.length - done.length - unchanged.length - inDoubt.length;
  const open = inDoubt.filter(({ now }) => !now).length;
  const were = (count) => `${many(count, "key")} ${count === 1 ? "was" : "were"}`;
  return html`
    <p>
      ${titled(action.replace(/e$/, ""))}ed ${many(done.length, "key")}${over ? "." : " so far."}
      ${unchanged.length > 0 && ` ${were(unchanged.length)} not changed by this.`}
      ${over && left > 0 && ` ${were(left)} not tried.`}
      ${stopped && " It was stopped, but changes that had been sent could not be called back."}
    </p>
    ${open > 0 && html`<p class="bad">${many(open, "key")} in doubt. Each is read again until the store answers.</p>`}
    <ul class="rows">
      ${[...inDoubt, ...unchanged].slice(0, RECORDS_SHOWN).map(({ record, error, now }) => html`
        <li key=${record.key + record.id}>
          <code>${record.key}</code><span class=${now || error.unchanged ? "hint" : "bad"}>${now ? whatBecameOf(record, now) : error.message}</span>${show(record)}
        </li>`)}
    </ul>`;
}

function whatBecameOf(record, now) {
  if (now.revision === record.revision) return "The store did not confirm the change, and does not have it so far.";
  return `The store did not confirm the change, and the key is now ${now.state}${now.settled_by ? `, says the ${now.settled_by}` : ""}.`;
}

// One key

function Found({ records, error }) {
  if (error) return html`<p class="bad">${error.message}</p>`;
  if (!records) return html`<p class="hint">Looking…</p>`;
  if (records.length === 1) return Details(records[0]);
  const first = records.length > RECORDS_SHOWN && `. These are the first ${RECORDS_SHOWN}`;
  return html`
    <h3>${records.length} records have this key, for different callers or paths${first}</h3>
    <ul class="rows">
      ${records.slice(0, RECORDS_SHOWN).map((record) => html`
        <li key=${record.id}>
          <span>${record.method} ${record.path}, by caller ${record.caller ?? "not known"}</span>
          <span>${record.state} ${record.status}, ${time(record.created)}</span>${show(record)}
        </li>`)}
    </ul>`;
}

function Details(record) {
  const more = record.settled_by ? `, says the ${record.settled_by}` : record.state === "unknown" && record.settles ? `, and ${SETTLES[record.settles]}` : "";
  const facts = {
    Key: html`<code>${record.key}</code>`,
    State: MEANINGS[record.state] + more,
    Status: record.status,
    Request: `${record.method} ${record.path}`,
    Route: record.route,
    Labels: labelsOf(record).join(", "),
    Caller: record.caller,
    "Request id": record.request_id,
    "First seen": time(record.created),
    Expires: record.expires && time(record.expires),
    Released: record.history.length > 0 && record.history.map((one) => html`<div>${time(one.released)} by the ${one.by}, when request ${one.request_id} was ${one.was} ${one.status}</div>`),
  };
  const correctable = record.settled_by === "operator" && !record.erased;
  const actions = { unknown: ["release", "resolve"], in_flight: [], released: [] }[record.state] ?? (correctable ? ["release", "correct"] : ["release"]);
  const stored = record.response && {
    status: String(record.status),
    headers: record.response.headers.filter(([name]) => !/^content-(length|encoding)$/i.test(name)).map((header) => header.join(": ")).join("\n"),
    body: record.response.body ?? record.response.unzipped_body ?? "",
  };
  return html`
    <dl class="facts">${Object.entries(facts).map(([name, value]) => value && html`<dt>${name}</dt><dd>${value}</dd>`)}</dl>
    <div>${Response(record)}</div>
    <div class="buttons">${actions.map((action) => html`<button key=${action} onClick=${() => propose(action, [record], stored)}>${titled(action)}…</button>`)}</div>`;
}

function Response({ response: stored, response_error: error, erased }) {
  const note = (text) => html`<p class="hint">${text}</p>`;
  if (erased) return note("Its response and labels have been erased.");
  if (!stored) return error && html`<p class="bad">${error}</p>`;
  if (!stored.stored) return note("Its response was not kept: it was too large, or its fence had not saved it.");
  if (stored.status_only) return note("Only its status is stored, with no headers and no body.");
  const body = stored.body ?? stored.unzipped_body;
  const text = [...stored.headers.map((header) => header.join(": ")), "", (body ?? "").slice(0, BODY_SHOWN)].join("\n");
  const notes = [
    body === undefined && "The body is not text.",
    stored.unzipped_body && "The body is shown unzipped.",
    body?.length > BODY_SHOWN && `These are the first ${BODY_SHOWN.toLocaleString()} of ${body.length.toLocaleString()} characters.`,
    !(body?.length <= BODY_SHOWN) && "oncegate keys show --json gives all of it.",
  ];
  return html`${note(notes.filter(Boolean).join(" "))}<pre tabindex="0">${text}</pre>`;
}

// The unknown keys

function Backlog({ filter, places, page, error, selected, selecting }, status) {
  const { records = [], total = 0, next } = page ?? {};
  const none = Object.values(filter).some((value) => value.trim()) ? "no unknown key matches this filter" : "none";
  const chosen = selected.size ? `; ${selected.size.toLocaleString()} selected` : "";
  const range = error ? "" : !page ? "looking…" : total ? `${total.toLocaleString()}, oldest first; page ${places.length}${chosen}` : none;
  const byHand = records.some((record) => !record.settles) || status?.conditions.some(({ cause }) => cause === "by_hand");
  const act = (action) => html`<button id=${action} disabled=${!page || !selected.size} onClick=${() => propose(action, [...selected.values()])}>${titled(action)}…</button>`;
  return html`
    <h3>Unknown keys <small id="range">${range}</small></h3>
    <p id="advice" class="hint">
      ${records.length > 0 && (byHand
        ? "Check in the API whether each took effect. If it did, resolve it. If it did not, release it."
        : "The gateway settles these by itself, so they need nobody.")}
    </p>
    <form id="filter" onSubmit=${submitting(() => {})}>
      ${Object.entries(FILTERS).map(([name, hint]) => html`
        <input name=${name} placeholder=${hint} aria-label=${hint} ...${AS_TYPED} value=${filter[name] ?? ""} onInput=${(event) => list({ ...filter, [name]: event.target.value }, true)} />`)}
    </form>
    <div class="buttons">
      <button id="select-all" disabled=${!selected.size && !total} onClick=${selectAllOrNone}>
        ${selected.size || selecting ? "Select none" : `Select all ${total.toLocaleString()}`}
      </button>
      ${act("release")}${act("resolve")}
      <button id="older" disabled=${places.length < 2} onClick=${() => turnTo(places.slice(0, -1))}>Older</button>
      <button id="newer" disabled=${!next} onClick=${() => turnTo([...places, next])}>Newer</button>
    </div>
    <ul id="unresolved" class="rows">
      ${records.map((record) => {
        const about = [record.route, `${record.method} ${record.path}`, record.status && `answered ${record.status}`, ...labelsOf(record), time(record.created), SETTLES[record.settles]];
        return html`
          <li key=${record.id}>
            <label><input type="checkbox" checked=${selected.has(record.id)} onChange=${(event) => select(record, event.target.checked)} /><code>${record.key}</code></label>
            <span class="hint">${about.filter(Boolean).join(" · ")}</span>${show(record)}
          </li>`;
      })}
    </ul>`;
}
