// The list of sessions, and its search box.

import { h } from "./dom.js";
import { ask, redraw, refresh } from "./live.js";
import { ago, badge, empty, number, section, sessionLink, table } from "./parts.js";

const TYPING_MS = 250;

export function searchView(parameters) {
  let text = parameters.get("q") ?? "";
  let starts = []; // where each page after the first begins
  let searching = false;
  let typing = null;
  let last = null;

  // The server searches for a limited time, and says where to go on from.
  async function load(superseded) {
    const query = text.trim();
    if (query && last && !searching) return last; // a search reads much, so only a person repeats it
    const sessions = new Map();
    let found = { before: starts.at(-1) };
    do {
      found = await ask("sessions", { q: query, before: found.before });
      for (const each of found.sessions) sessions.set(each.session, each);
    } while (found.before !== null && !found.full && !superseded());
    if (superseded()) return last;
    searching = false;
    return (last = { sessions: [...sessions.values()], before: found.before, query });
  }

  function go(pages) {
    clearTimeout(typing);
    [starts, searching] = [pages, true];
    redraw();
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
  const draw = ({ sessions, before, query }, { now }) =>
    section("Sessions", searching ? "Searching…" : "A session is all that one task caused. The latest activity comes first.",
      h("form", { onsubmit, role: "search" },
        h("input", {
          type: "search", value: text, oninput, maxlength: 1024, "aria-label": "Search sessions",
          placeholder: "An id, a key, a subject, or a pattern such as orders.*",
        })),
      sessions.length
        ? h("div.card", table(["Session", "State", "First message", "Key", "#Messages", "#Started"],
            sessions.map((each) => row(each, now)), "wide"))
        : empty(query ? `No session matches “${query}”. Case matters.` : "This ledger has no sessions yet."),
      h("div.actions",
        starts.length > 0 && button("Newer", starts.slice(0, -1)),
        before !== null && button("Older", [...starts, before])));
  return { load, draw };
}

const row = (each, now) => ({
  key: each.session,
  cells: [
    sessionLink(each.session),
    badge(each.state),
    [h("code", each.subject), h("div.note.clip", each.preview)],
    each.key && h("code", each.key),
    number(each.messages),
    ago(each.time, now),
  ],
});
