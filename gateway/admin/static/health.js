// The headline, the figures, the chart and the routes. They need no token.

import { CHART_MS, GROUPS, showGateway } from "./state.js";
import { html, many, sentence, sum, time } from "./text.js";

const ROUTES_SHOWN = 200;
const STOPPED = ["replayed", "request_in_progress", "response_not_stored", "repeated_at_once"];
const REFUSED = ["key_missing", "key_invalid", "key_reused", "caller_changed", "caller_unverified", "request_too_large"];
const STORES = { sqlite: "SQLite", redis: "Redis", postgresql: "PostgreSQL" };
const MODES = { enforce: "enforced", observe: "only observed", off: "not protected", removed: "no longer in the config" };
const NO_ANSWER = { cause: "gateway", level: "failing", text: "The gateway does not answer" };

const isTrouble = ({ level }) => level === "failing" || level === "warning";

export function Headline({ status, answering }) {
  const conditions = answering ? status.conditions : [NO_ANSWER], [first, ...others] = conditions.filter(isTrouble);
  const work = conditions.find(({ level }) => level === "working");
  const well = `${conditions.some(({ level }) => level === "note") ? "Nearly all" : "All"} is well${work ? `. ${work.text}` : ""}`;
  const text = answering === null ? "Connecting…" : first ? first.text + (others.length ? ` (and ${others.length} more)` : "") : well;
  return html`
    <header>
      <h1>Oncegate <span id="gateway">${status?.name} <small>${status && `${status.version}, started ${time(status.started)}`}</small></span></h1>
      <p id="verdict" role="status" class=${answering === null ? "" : first?.level ?? "good"}>${text}</p>
    </header>`;
}

export function Fleet({ status, others, shownBefore }) {
  const change = shownBefore === status?.name ? "This gateway has been restarted" : `${shownBefore} no longer answers here, so this page now shows ${status?.name}`;
  return html`
    <ul id="others" aria-label="Other gateways at this address">
      ${shownBefore && html`<li class="hint">${change}. Its counts and its chart are its own.</li>`}
      ${others.map(({ status: other }) => {
        const trouble = other.conditions.filter(isTrouble);
        const text = trouble.map(({ text, routes }) => text + (routes.length ? ` on ${routes.slice(0, 3).join(", ")}` : "")).join(". ");
        return html`
          <li key=${other.name + other.started}>
            <b>${other.name}</b> also answers at this address. <span class=${trouble[0]?.level}>${text || "Nothing is wrong there"}.</span>
            ${" "}<button onClick=${() => showGateway(other)}>Show it</button>
          </li>`;
      })}
    </ul>`;
}

export function Conditions({ status, answering }) {
  const justOver = answering ? status.past.filter(({ until }) => until > status.now - 120).slice(0, 3) : [];
  return html`
    <ul id="conditions" aria-label="What is so now">
      ${answering && status.conditions.map(({ cause, level, text, detail, since, routes }) => html`
        <li key=${cause} class=${level}>
          <b>${sentence(text)}</b> <span>${detail && sentence(detail)}</span> <small>Since ${time(since)}${level === "working" && ". It needs nobody"}.</small>
          ${cause === "refused" && status.observed.filter(({ route }) => routes.slice(0, 3).includes(route)).flatMap(({ findings }) => findings.map(Finding))}
        </li>`)}
    </ul>
    <ul id="just-over" aria-label="What has just ended">${justOver.map(Ended)}</ul>`;
}

function Ended({ cause, text, detail, since, until }) {
  const when = until - since < 1 ? `At ${time(since)}` : `From ${time(since).replace(" UTC", "")} to ${time(until)}`;
  return html`<li key=${cause + since + until}><span>${sentence(text)} ${detail && sentence(detail)}</span> <small>${when}.</small></li>`;
}

export function Past({ status }) {
  return status && html`<section><h2>Earlier</h2><ul id="past" class="rows">${status.past.map(Ended)}</ul></section>`;
}

export function Tiles({ status, answering }) {
  const now = answering ? status : {};
  const count = (outcomes) => now.routes && sum(now.routes.flatMap((route) => outcomes.map((outcome) => route.outcomes[outcome] ?? 0)));
  const full = now.store_fullness >= 0.01 ? `, ${Math.min(Math.round(now.store_fullness * 100), 100)}% full` : "";
  const tiles = [
    ["stopped", "Duplicates stopped", count(STOPPED)],
    ["refused", "Refused", count(REFUSED), now.conditions?.some(({ cause }) => cause === "refused")],
    ["unknown", "Unknown keys", now.unknown_keys, now.conditions?.some(({ cause }) => cause === "by_hand")],
    ["store", (STORES[status?.store] ?? "Store") + full, answering ? (now.store_up ? "up" : "failing") : null, !now.store_up],
    ["in-flight", "In flight", now.in_flight],
    ["streams", "Open streams", now.streams],
    ["waiting", "Duplicates waiting", now.waiting],
    ["pending", "Pending writes", now.pending_writes, now.pending_writes],
  ];
  return html`
    <dl id="tiles">
      ${tiles.map(([id, name, value, bad]) => html`
        <div><dt>${name}</dt><dd id=${id} class=${value == null ? "not-known" : bad ? "bad" : ""}>${value?.toLocaleString() ?? "not known"}</dd></div>`)}
    </dl>`;
}

export function Chart({ bars }) {
  const peak = Math.max(0, ...bars.map((bar) => sum(bar.rates ?? []))), across = 600 / CHART_MS;
  const rectangles = bars.map(({ from, to, rates }) => {
    const place = { x: 600 - (bars.at(-1).to - from) * across, width: Math.max((to - from) * across - (rates ? 0.6 : 0), 0) };
    if (!rates) return html`<rect class="gap" ...${place} y="0" height="100" />`;
    let y = 100;
    return Object.keys(GROUPS).map((group, part) => {
      const height = (rates[part] / Math.max(peak, 1)) * 100;
      return height > 0 && html`<rect class=${group} ...${place} y=${(y -= height)} height=${height} />`;
    });
  });
  return html`
    <section>
      <h2>Requests a second <small>the last two minutes; peak ${peak.toFixed(peak < 10 ? 1 : 0)}</small></h2>
      <svg id="chart" viewBox="0 0 600 100" preserveAspectRatio="none" role="img" aria-label="Requests a second, by outcome">${rectangles}</svg>
      <ul id="legend">${Object.keys(GROUPS).map((group) => html`<li class=${group}>${group}</li>`)}<li class="gap">not known</li></ul>
    </section>`;
}

export function Routes({ status }) {
  if (!status) return null;
  const failing = new Set(status.conditions.filter(isTrouble).flatMap(({ routes }) => routes));
  const troubleOf = (route) => status.conditions.filter((one) => isTrouble(one) && one.routes.includes(route.name));
  const requests = (route) => sum([...Object.values(route.outcomes), ...Object.values(route.failed)]);
  const place = (route) => (failing.has(route.name) ? 0 : route.mode === "removed" ? 3 : requests(route) ? 1 : 2);
  const shown = status.routes.toSorted((one, other) => place(one) - place(other)).slice(0, ROUTES_SHOWN);
  const counts = (named, kind) => Object.entries(named).map(([name, count]) => html`<span class=${kind}>${count.toLocaleString()} ${name}</span> `);
  return html`
    <section>
      <h2>Routes <small>failing ones first; counts are since this gateway started</small></h2>
      <ul id="routes" class="rows">
        ${shown.map((route) => html`
          <li key=${route.name}>
            <span><span class=${failing.has(route.name) ? "name bad" : "name"}>${route.name}</span> <small>${MODES[route.mode]}</small></span>
            <span class="counts">
              ${counts(route.outcomes, "")}${counts(route.failed, failing.has(route.name) ? "bad" : "")}
              <small>${requests(route) ? `adds ${((route.overhead / requests(route)) * 1000).toFixed(2)} ms` : "no requests"}</small>
            </span>
            ${failing.has(route.name) && html`<div class="whole bad">${troubleOf(route).map(({ text }) => sentence(text)).join(" ")}</div>`}
            ${Object.entries(route.tools).map(([tool, outcomes]) => html`<div class="whole counts"><code>${tool}</code> ${counts(outcomes, "")}</div>`)}
          </li>`)}
        ${status.routes.length > shown.length && html`<li class="hint">and ${many(status.routes.length - shown.length, "more route")}</li>`}
      </ul>
    </section>`;
}

export function Observed({ status }) {
  if (!status?.observed.length) return null;
  const withoutExamples = status.observed.some(({ findings }) => findings.some(({ examples }) => !examples.length));
  return html`
    <section>
      <h2>Advice <small>who is turned away or would be, under each route's present rules</small></h2>
      ${withoutExamples && html`<p class="hint">With the admin token, each finding shows its latest examples.</p>`}
      <ul id="observed" class="rows">${status.observed.map(Findings)}</ul>
    </section>`;
}

function Findings({ route, since, requests, duplicates, turned_away: turnedAway, refused, findings }) {
  const observed = `${many(requests, "request")}: ${duplicates.toLocaleString()} would be replayed, and ${turnedAway.toLocaleString()} turned away`;
  return html`
    <li key=${route}>
      <span><span class="name">${route}</span> <small>since ${time(since)}</small></span>
      <span>${requests ? observed : refused > 0 && `${refused.toLocaleString()} refused`}</span>
      ${findings.map(Finding)}
    </li>`;
}

function Finding({ count, what, advice, setting, examples }) {
  const example = (one) => html`
    <p class="hint">${time(one.time)} · ${one.method} ${one.path} · ${one.key === null ? "no key" : html`<code>${one.key}</code>`} · ${one.client}</p>`;
  return html`
    <div class="whole finding">
      ${count.toLocaleString()} ${what}. <span class="hint">${advice}${setting ? ":" : "."}</span>
      ${setting && html`<pre>${setting}</pre>`}
      ${examples.slice(-3).map(example)}
      ${examples.length > 3 && html`<details><summary class="hint">Earlier examples</summary>${examples.slice(0, -3).map(example)}</details>`}
    </div>`;
}
