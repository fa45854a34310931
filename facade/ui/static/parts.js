// Numbers, times and the small pieces that every page uses. Times are seconds since 1970.

import { h } from "./dom.js";

export const number = (value) =>
  value.toLocaleString("en", Math.abs(value) < 0.001 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: 4 });
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
// The server counts waits up to 1,000.
export const capped = (value) => (value < 1000 ? value : "999+");
export const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
export const short = (id) => id.slice(0, 12);
export const clock = (time) => new Date(time * 1000).toLocaleString();

const UNITS = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"], [0.001, "ms"]];

export function duration(seconds) {
  if (seconds >= 59.5) {
    const [[size, unit], [small, smallUnit]] = UNITS.filter(([size]) => size <= Math.round(seconds));
    const total = Math.round(seconds / small) * small;
    return `${Math.floor(total / size)} ${unit}${total % size ? ` ${(total % size) / small} ${smallUnit}` : ""}`;
  }
  const [size, unit] = UNITS.find(([size]) => seconds >= size) ?? UNITS.at(-1);
  const amount = Math.max(0, seconds) / size;
  return `${Number(amount.toFixed(amount < 10 ? 1 : 0))} ${unit}`;
}

export const since = (time, now) => duration(Math.max(1, Math.round(now - time)));
export const ago = (time, now) => h("time", { title: clock(time) }, `${since(time, now)} ago`);

const CAUSES = {
  broker: "in the broker for", outbox: "in the outbox", delay: "delayed",
  retry: "to be tried again by", serial: "behind a serial key of", queue: "queued for",
};

// What some of a session's messages wait for.
export const pending = ({ cause, subject, agent, count: messages, due }) =>
  [count(messages, "message"), "on", subject, CAUSES[cause], agent, due && `until ${clock(due)}`].filter(Boolean).join(" ");

export const settlement = (happened) => happened !== undefined && (happened ? "it happened" : "it did not happen");

const TONES = {
  good: ["live", "done", "resumed"],
  busy: ["running"],
  warn: ["waiting", "parked", "paused", "delayed", "unsent", "stalled", "observed", "unattended", "overdue", "timed_out", "unknown", "in_doubt", "diverged", "stale", "budget", "drift"],
  bad: ["held", "silent", "stuck", "loop", "failed", "invalid"],
};

export const tone = (word) => Object.keys(TONES).find((name) => TONES[name].includes(word)) ?? "calm";
export const badge = (word) => h("span.badge", { class: tone(word) }, word.replace("_", " "));
export const sessionLink = (id, q) =>
  h("a.id", { href: `#/sessions/${id}${q ? `?${new URLSearchParams({ q })}` : ""}` }, short(id));
export const empty = (text) => h("p.empty", text);

export const section = (title, note, ...content) =>
  h("section", { key: title }, h("div.heading", h("h2", title), h("span.note", note)), content);

export const tile = (label, value, note, className) =>
  h("div.tile", { class: className }, h("span.label", label), h("strong", value), h("span.note", note));

// A column whose title starts with "#" holds numbers. A row is { key, cells }.
export function table(titles, rows, className) {
  const align = (column) => titles[column].startsWith("#") && "numeric";
  const label = (column) => titles[column].replace("#", "");
  const cell = (content, column) =>
    h("td", { class: align(column), "data-label": label(column) }, h("div", content));
  return h(
    "table",
    { class: className },
    h("thead", h("tr", titles.map((_, column) => h("th", { class: align(column) }, label(column))))),
    h("tbody", rows.map(({ key, cells }) => h("tr", { key }, cells.map(cell)))),
  );
}

// Pairs of a name and a value. One without a value is left out.
export const facts = (pairs) =>
  h("dl", pairs.filter(([, value]) => value || value === 0).map(([name, value]) => [h("dt", name), h("dd", value)]));
