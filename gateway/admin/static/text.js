// Keys, paths and bodies are written by clients. Whatever goes into `html` as a value stays text.

import htm from "./htm.js";
import { h } from "./preact.js";

export const html = htm.bind(h);
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
export const many = (count, thing) => `${count.toLocaleString()} ${thing}${count === 1 ? "" : "s"}`;
export const titled = (word) => word[0].toUpperCase() + word.slice(1);
export const AS_TYPED = { autocomplete: "off", autocapitalize: "off", spellcheck: false };
export const labelsOf = (record) => Object.entries(record.labels).map((pair) => pair.join("="));
export const sentence = (text) => (/[.?]$/.test(text) ? text : `${text}.`);

// In UTC, as the log is. `moment` is in seconds, or as the log writes it.
export function time(moment) {
  const text = new Date(typeof moment === "number" ? moment * 1000 : moment).toISOString();
  const today = text.startsWith(new Date().toISOString().slice(0, 10));
  return `${text.replace("T", " ").slice(today ? 11 : 0, 19)} UTC`;
}

export const submitting = (action) => (event) => {
  event.preventDefault();
  action();
};
