// The whole page is drawn from the one state in state.js, after each change to it.

import { Dialog } from "./dialog.js";
import { Chart, Conditions, Fleet, Headline, Observed, Past, Routes, Tiles } from "./health.js";
import { Keys } from "./keys.js";
import { render } from "./preact.js";
import { start, state } from "./state.js";
import { html } from "./text.js";

const page = () => html`
  <${Headline} ...${state} />
  <main class=${state.answering ? "" : "stale"}>
    <${Conditions} ...${state} />
    <${Fleet} ...${state} />
    <${Tiles} ...${state} />
    <${Chart} ...${state} />
    <${Keys} ...${state} />
    <${Observed} ...${state} />
    <${Routes} ...${state} />
    <${Past} ...${state} />
  </main>
  ${state.dialog && html`<${Dialog} key=${state.dialog.number} ...${state.dialog} />`}
`;

start(() => {
  const focused = document.activeElement, around = focused?.parentElement?.closest("[tabindex='-1']");
  render(page(), document.body);
  // Or the keyboard would have to start again from the top of the page.
  if (around?.isConnected && (focused.disabled || !focused.isConnected)) around.focus({ preventScroll: true });
});
