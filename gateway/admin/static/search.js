// Finding keys of any state by what support knows: a route, a path, a label or a time.

import { ask, lookUp, state, update } from "./state.js";
import { AS_TYPED, html, labelsOf, many, submitting, time } from "./text.js";

const MOST = 200;
const FIELDS = { path: "Path: /orders/7/**", route: "Route", label: "label=value", since: "Since: 2h", until: "Until: 2027-01-31T15:04" };
const STATES = { "": "Any but released", completed: "Completed", unknown: "Unknown", in_flight: "In flight", released: "Released" };

// The gateway sends a line with its progress several times a second, and stops when we hang up.
async function find() {
  state.search?.stop.abort();
  const filter = Object.fromEntries(Object.entries(state.typedSearch).map(([name, value]) => [name, value.trim()]));
  const search = { records: [], examined: 0, stop: new AbortController() };
  update(state, { search });
  try {
    const body = await ask("search", { ...filter, limit: MOST }, { asLines: true, signal: search.stop.signal });
    const reader = body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", piece; !(piece = await reader.read()).done; ) {
      const lines = (rest + piece.value).split("\n");
      rest = lines.pop();
      for (const { records, examined, done, more, detail } of lines.map((line) => JSON.parse(line))) {
        if (detail) throw new Error(`The store failed: ${detail}.`);
        const newestFirst = [...search.records, ...records].sort((one, other) => other.created.localeCompare(one.created));
        update(search, { records: newestFirst, examined, done, more });
      }
    }
    if (!search.done) throw new Error("The search was cut short.");
  } catch (error) {
    update(search, { error: search.stop.signal.aborted ? null : error });
  }
  update(search, { over: true });
}

function progressOf({ records, examined, over, done, more, error }) {
  const found = `${many(records.length, "key")} found among ${examined.toLocaleString()}`;
  if (!over) return `Searching: ${found} so far.`;
  if (!done) return error && !examined ? "" : `Stopped, with ${found}. There may be more.`;
  if (more) return `More than ${MOST} keys match, and these are only some of them. Narrow the search.`;
  return records.length ? `${found}, newest first.` : `No key matches, of ${examined.toLocaleString()}. It may have expired, or the request may have had no key.`;
}

export function Search({ search, typedSearch }) {
  const typed = (name) => ({
    name, value: typedSearch[name] ?? "", onInput: (event) => update(state, { typedSearch: { ...typedSearch, [name]: event.target.value } }),
  });
  return html`
    <div tabindex="-1">
      <h3>Find a key <small>times are in UTC, and are when a key was first seen</small></h3>
      <form id="search" onSubmit=${submitting(find)}>
        ${Object.entries(FIELDS).map(([name, hint]) => html`<input placeholder=${hint} aria-label=${hint} ...${AS_TYPED} ...${typed(name)} />`)}
        <select aria-label="State" ...${typed("state")}>${Object.entries(STATES).map(([value, name]) => html`<option value=${value}>${name}</option>`)}</select>
        <button>Search</button>
        <button id="stop" type="button" disabled=${!search || search.over} onClick=${() => search.stop.abort()}>Stop</button>
      </form>
      <p id="searched" class="hint" role="status"><span class="bad">${search?.error?.message}</span> ${search && progressOf(search)}</p>
      <ul id="matches" class="rows">
        ${search?.records.map((record) => html`
          <li key=${record.key + record.id}>
            <code>${record.key}</code>
            <span class="hint">${[`${record.state} ${record.status ?? ""}`, `${record.method} ${record.path}`, record.route, ...labelsOf(record), time(record.created)].join(" · ")}</span>
            <button onClick=${() => lookUp(record.key, record.id)}>Show</button>
          </li>`)}
      </ul>
    </div>`;
}
