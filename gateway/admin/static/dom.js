// Keys, paths and bodies are written by clients, so all text goes in as text nodes.

export const $ = (id) => document.getElementById(id);
export const many = (count, thing) => `${count.toLocaleString()} ${thing}${count === 1 ? "" : "s"}`;

export function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children.filter((child) => child !== null));
  return node;
}

export function button(text, onclick) {
  return Object.assign(element("button", "", text), { onclick });
}

// Leaves a part alone while its data is the same, so that focus and selected text stay where they are.
const drawn = new Map();
export function draw(id, data, make) {
  const text = JSON.stringify(data);
  if (drawn.get(id) !== text) $(id).replaceChildren(...make(data));
  drawn.set(id, text);
}

// Asks the admin port with the token. Its errors are in plain words.
export async function ask(path, query, options = {}) {
  const token = $("token").value.trim();
  if (!token) throw new Error("Enter the admin token first.");
  if (/[^!-~]/.test(token)) throw new Error("The token has a character that no token has, such as a curly quote or a space.");
  const given = Object.entries(query).filter(([, value]) => value);
  let response, answer;
  try {
    const request = { headers: { Authorization: `Bearer ${token}` }, signal: AbortSignal.timeout(60_000), ...options };
    response = await fetch(`${path}?${new URLSearchParams(given)}`, request);
    answer = await response.json();
  } catch {
    throw new Error("The gateway does not answer.");
  }
  if (response.ok) return answer;
  const wrongToken = response.status === 401 && answer.detail.startsWith("Send");
  const detail = response.status === 503 ? `The store fails: ${answer.detail}` : answer.detail;
  throw Object.assign(new Error(wrongToken ? "That is not the admin token." : `${detail}.`), { status: response.status });
}
