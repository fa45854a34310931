// The list of sessions, and its search box.

import { h } from "./dom.js";
import { ask, refresh } from "./live.js";
import { ago, badge, empty, number, pending, section, sessionLink, table } from "./parts.js";

const TYPING_MS = 250;

export function searchView(parameters) {
  let text = parameters.get("q") ?? "";
  let starts = []; // where each page after the first begins
  let query = text.trim();
  let typing = null;
  let found = null;

  // The server searches for a limited time, and returns where to continue. Results are shown as
  // they arrive. A full search is expensive, so it is never repeated automatically.
  async function load(superseded) {
    if (query && found && !found.cut_short) return found;
    const earlier = found?.cut_short ? found : { sessions: [], before: starts.at(-1) };
    const next = await ask("sessions", { q: query, before: earlier.before });
    if (superseded()) return null;
    const all = new Map([...earlier.sessions, ...next.sessions].map((each) => [each.session, each]));
    if (next.cut_short) setTimeout(refresh);
    return (found = { ...next, sessions: [...all.values()] });
  }

  function go(pages) {
    clearTimeout(typing);
    [starts, query, found] = [pages, text.trim(), null];
    refresh();
  }

  function oninput(event) {
    text = event.target.value;
    history.replaceState(null, "", `#/sessions?${new URLSearchParams({ q: text })}`);
    clearTimeout(typing);
    typing = setTimeout(() => location.hash.startsWith("#/sessions?") && go([]), TYPING_MS);
  }

  function onsubmit(event) {
    event.preventDefault();
    go([]);
  }

  const button = (label, pages) => h("button", { key: label, onclick: () => go(pages) }, label);
  const nothing = (searching) =>
    searching ? "Searching…" : query ? `No ${starts.length ? "other " : ""}session matches “${query}”. Case matters.` : "No sessions.";
  const draw = ({ sessions, before, cut_short }, { now }) =>
    section("Sessions", "A session is all that one task caused. The latest activity comes first.",
      h("form", { onsubmit, role: "search" },
        h("input", {
          type: "search", value: text, oninput, maxlength: 1024, "aria-label": "Search sessions",
          placeholder: "An id, a key, a subject, or a pattern such as orders.*",
        })),
      sessions.length
        ? h("div.card", table(["Session", "State", "First message", "Key", "#Messages", "#Started"],
            sessions.map((each) => row(each, now)), "wide"))
        : empty(nothing(cut_short)),
      h("div.actions",
        starts.length > 0 && button("Back", starts.slice(0, -1)),
        cut_short
          ? sessions.length > 0 && h("span.note", "Searching older messages…")
          : before !== null && button(query ? "Search further" : "Older", [...starts, before])));
  return { load, draw };
}

const row = (each, now) => ({
  key: each.session,
  cells: [
    sessionLink(each.session),
    [badge(each.state), each.state === "waiting" && each.waiting_for.slice(0, 1).map((first) => h("div.note", pending(first)))],
    [h("code", each.subject), h("div.note.clip", each.preview)],
    each.key && h("code", each.key),
    number(each.messages),
    ago(each.time, now),
  ],
});
