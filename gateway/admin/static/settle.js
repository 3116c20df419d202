// Releasing or resolving keys, after a confirmation that says what will follow.

import { $, ask, many } from "./dom.js";

const AT_ONCE = 6;

function follows(action, records) {
  if (action === "resolve") {
    const same = records.length > 1 ? " All of these keys get the same one, so put nothing in it that is one caller's own." : "";
    return `Every retry will get this response, and will not run. Do this only if the request took effect.${same}`;
  }
  if (records.some((record) => record.state === "completed")) return "This request has run. A retry will run it a second time.";
  return "A retry will run. If the first request did take effect, that is a second time, so check in the API first.";
}

// Gives what became of them in words, or null if nothing was changed.
export function settle(action, records) {
  const verb = action === "release" ? "Release" : "Resolve";
  const what = records.length === 1 ? records[0].key : many(records.length, "key");
  $("question").textContent = `${verb} ${what}?`;
  $("follows").textContent = follows(action, records);
  $("go").textContent = verb;
  $("progress").textContent = "";
  $("decision").reset();
  $("answer").hidden = $("answer").disabled = action === "release";
  $("go").disabled = false;
  $("confirm").showModal();

  return new Promise((done) => {
    let running = false;
    $("cancel").onclick = () => $("confirm").close();
    // The event comes late, so while the dialog is open it is that of the one before.
    $("confirm").onclose = () => running || $("confirm").open || done(null);
    $("decision").onsubmit = async (event) => {
      event.preventDefault();
      running = $("go").disabled = true;
      const { changed, errors } = await change(action, records);
      running = $("go").disabled = false;
      if (!changed && errors[0]?.status === 400 && $("confirm").open) { // the response can still be mended
        $("progress").textContent = errors[0].message;
        return;
      }
      const rest = records.length - changed;
      done(`${verb}d ${many(changed, "key")}.${rest ? ` ${many(rest, "key")} stayed unchanged. ${errors[0]?.message ?? ""}` : ""}`);
      $("confirm").close();
    };
  });
}

// Closing the dialog stops it. Each change names the revision that was seen, so a key that has moved on is left alone.
async function change(action, records) {
  const headers = $("answer-headers").value.split("\n").filter((line) => line.trim());
  const response = { status: Number($("answer-status").value), headers, body: $("answer-body").value };
  const options = { method: "POST", body: action === "resolve" ? JSON.stringify(response) : null };
  const queue = records.values(), errors = [];
  let changed = 0;
  await Promise.all(Array.from({ length: AT_ONCE }, async () => {
    for (const { key, id, revision } of queue) {
      if (!$("confirm").open || errors.some((error) => ![404, 409].includes(error.status))) return;
      await ask(`keys/-/${action}`, { key, id, revision }, options).then(() => changed++, (error) => errors.push(error));
      $("progress").textContent = `${changed.toLocaleString()} of ${records.length.toLocaleString()}`;
    }
  }));
  return { changed, errors };
}
