// Call the server, and keep one view on the page up to date.

import { h, patch } from "./dom.js";

const REFRESH_MS = 2000;
const TOAST_MS = 8000;
const token = new URLSearchParams(location.search).get("token");

export async function ask(path, query = {}, body = undefined) {
  const given = Object.entries(query).filter(([, value]) => value !== undefined && value !== null);
  const response = await fetch(`api/${path}?${new URLSearchParams(given)}`, {
    method: body ? "POST" : "GET",
    headers: { Authorization: `Bearer ${token}` },
    body: body && JSON.stringify(body),
  }).catch(() => {
    throw new Error("the dashboard's server does not answer; run `fiamme ui` again");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

// A view is { load, draw }: `load` fetches its data, and `draw` turns that into elements.
let current = null;
let timer = null;
let toastTimer = null;
let turn = 0;

export function show(view, frame) {
  current = { view, frame, data: null, pulse: current?.pulse, trouble: null };
  document.querySelector("main").replaceChildren();
  redraw();
  refresh();
}

export async function refresh() {
  const mine = ++turn;
  clearTimeout(timer);
  const began = performance.now();
  const superseded = () => mine !== turn;
  const answers = await Promise.allSettled([current.view.load(superseded), ask("pulse")]);
  if (superseded()) return;
  current.data = answers[0].value ?? current.data;
  current.pulse = answers[1].value ?? current.pulse;
  current.trouble = answers.find((answer) => answer.reason)?.reason.message;
  // A view that is slow to read is read less often, so that watching it does not load the ledger.
  const pause = Math.max(REFRESH_MS, 4 * (performance.now() - began));
  if (!document.hidden) timer = setTimeout(refresh, pause);
  redraw();
}

export function redraw() {
  const { view, frame, data, pulse, trouble } = current;
  const stale = data ? " What follows may be out of date." : "";
  patch(document.querySelector("header"), frame(pulse, trouble));
  patch(document.querySelector("main"), [
    trouble ? h("p.banner.bad", { key: "trouble", role: "alert" }, `Error: ${trouble}.${stale}`) : null,
    data && pulse ? view.draw(data, pulse) : !trouble && h("p.empty", "Loading…"),
  ]);
}

export function toast(text) {
  const element = document.getElementById("toast");
  element.textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => element.replaceChildren(), TOAST_MS);
}

document.addEventListener("visibilitychange", () => document.hidden || refresh());
