// The question before a change. It says what will follow, and to whose keys.

import { carryOut, closeDialog, typeResponse } from "./state.js";
import { html, many, submitting, titled } from "./text.js";

function follows(action, records) {
  if (action === "correct") return "Every retry from now on will get this response in place of the stored one. None will run.";
  if (action === "resolve") {
    const same = records.length > 1 ? " All of these keys get the same one, so put nothing in it that is one caller's own." : "";
    return `Every retry will get this response, and will not run. Do this only if the request took effect.${same}`;
  }
  if (records.some((record) => record.state === "completed")) return "This request has run. A retry will run it a second time.";
  return "A retry will run. If the first request did take effect, that is a second time, so check in the API first.";
}

function open(dialog) {
  if (dialog) queueMicrotask(() => dialog.isConnected && dialog.showModal());
}

export function Dialog({ number, action, records, response, warning, error, run }) {
  const routes = new Map();
  for (const { route } of records) routes.set(route, (routes.get(route) ?? 0) + 1);
  const typed = (name) => ({ id: `answer-${name}`, value: response[name], onInput: (event) => typeResponse({ [name]: event.target.value }) });
  // The state first, since the dialog's own event comes late. Closing it gives the focus back.
  const cancel = (event) => {
    event.target.closest("dialog").close();
    closeDialog(number);
  };
  const tried = run && run.done.length + run.unchanged.length + run.inDoubt.length;
  return html`
    <dialog id="confirm" ref=${open} aria-labelledby="question" aria-describedby="follows" onCancel=${cancel} onClose=${() => closeDialog(number)}>
      <form tabindex="-1" onSubmit=${submitting(() => carryOut())}>
        <h2 id="question">${titled(action)} ${records.length === 1 ? records[0].key : many(records.length, "key")}?</h2>
        <ul id="whose">${[...routes].map(([route, count]) => html`<li>${many(count, "key")} of the route <b>${route}</b></li>`)}</ul>
        <p id="follows">${follows(action, records)}</p>
        ${action !== "release" && html`
          <fieldset disabled=${Boolean(run)}>
            <label>Status <input type="number" min="200" max="599" required ...${typed("status")} /></label>
            <label>Headers, one on each line <textarea rows="2" spellcheck=${false} ...${typed("headers")} /></label>
            <label>Body <textarea rows="4" spellcheck=${false} ...${typed("body")} /></label>
          </fieldset>`}
        <p id="progress" role="status" class=${run ? "" : "bad"}>
          ${run ? `${tried.toLocaleString()} of ${records.length.toLocaleString()}` : warning ?? (error && `${error.unchanged ? "" : "In doubt. "}${error.message}`)}
        </p>
        <div class="buttons">
          <button id="cancel" type="button" autofocus onClick=${cancel}>${run ? "Send no more" : "Cancel"}</button>
          <button id="go" class="grave" disabled=${Boolean(run || warning)}>${titled(action)}</button>
          ${warning && !run && html`<button id="anyway" type="button" class="grave" onClick=${() => carryOut(true)}>${titled(action)} anyway</button>`}
        </div>
      </form>
    </dialog>`;
}
