// Call the server, and keep one view on the page up to date.

import { h, patch } from "./dom.js";

const REFRESH_MS = 2000;
const LONGEST_PAUSE_MS = 15000;
const LATE_MS = 6000;
const GIVE_UP_MS = 60000;
const TOAST_MS = 8000;
const token = new URLSearchParams(location.search).get("token");

// How many requests are late. Any of them means that the page may be out of date.
let late = 0;

export async function ask(path, query = {}, body = undefined) {
  const given = Object.entries(query).filter(([, value]) => value !== undefined && value !== null);
  const unanswered = () => {
    const doubt = body ? ", so it is not known whether this took effect" : "";
    throw new Error(`the dashboard's server does not answer${doubt}; check that \`fiamme ui\` runs`);
  };
  let isLate = false;
  const watch = !body && setTimeout(() => {
    isLate = true;
    late += 1;
    redraw();
  }, LATE_MS);
  try {
    const response = await fetch(`api/${path}?${new URLSearchParams(given)}`, {
      method: body ? "POST" : "GET",
      headers: { Authorization: `Bearer ${token}` },
      body: body && JSON.stringify(body),
      signal: AbortSignal.timeout(GIVE_UP_MS),
    }).catch(unanswered);
    const text = await response.text().catch(unanswered);
    if (!response.ok) throw new Error(text);
    return JSON.parse(text);
  } finally {
    clearTimeout(watch);
    if (isLate) late -= 1;
  }
}

// A view is { load, draw }: `load` fetches its data, and `draw` turns that into elements.
// `load` gets a test of whether it is superseded, and a function that shows early results.
let current = null;
let timer = null;
let toastTimer = null;
let turn = 0;

export function show(view, frame) {
  current = { view, frame, data: null, pulse: current?.pulse, trouble: null, took: 0 };
  document.querySelector("main").replaceChildren();
  redraw();
  refresh();
}

export async function refresh() {
  const mine = ++turn;
  clearTimeout(timer);
  const began = performance.now();
  const superseded = () => mine !== turn;
  const showEarly = (data) => superseded() || redraw((current.data = data));
  const beat = ask("pulse").then((pulse) => superseded() || (current.pulse = pulse));
  const answers = await Promise.allSettled([current.view.load(superseded, showEarly), beat]);
  if (superseded()) return;
  current.data = answers[0].value ?? current.data;
  current.trouble = answers.find((answer) => answer.reason)?.reason.message;
  // A view that is slow to read is read less often, so that watching it does not load the ledger.
  // It must be slow twice in a row, so that one stall does not delay the next refresh.
  const took = performance.now() - began;
  const pause = Math.max(REFRESH_MS, Math.min(4 * took, 4 * current.took, LONGEST_PAUSE_MS));
  current.took = took;
  if (!document.hidden) timer = setTimeout(refresh, pause);
  redraw();
}

export function redraw() {
  const { view, frame, data, pulse } = current;
  const trouble = current.trouble ?? (late > 0 ? "the dashboard's server is slow to answer" : null);
  const stale = data ? " What follows may be out of date." : "";
  patch(document.querySelector("header"), frame(pulse, trouble));
  patch(document.querySelector("main"), [
    trouble ? h("p.banner.bad", { key: "trouble", role: "alert" }, `Error: ${trouble}.${stale}`) : null,
    data && pulse ? view.draw(data, pulse) : !trouble && h("p.empty", "Loading…"),
  ]);
}

// News of something that was not done stays until it is dismissed.
export function toast(text, done = true) {
  const element = document.getElementById("toast");
  const clear = () => element.replaceChildren();
  element.className = done ? "" : "undone";
  patch(element, [h("p", text), !done && h("button", { onclick: clear }, "Close")]);
  clearTimeout(toastTimer);
  if (done) toastTimer = setTimeout(clear, TOAST_MS);
}

document.addEventListener("visibilitychange", () => document.hidden || refresh());
