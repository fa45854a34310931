// The list of sessions, and its search box.

import { recall, recallAll, remember } from "./address.js";
import { h } from "./dom.js";
import { ask, refresh } from "./live.js";
import { ago, badge, empty, number, pending, section, sessionLink, table } from "./parts.js";

const TYPING_MS = 250;

export function searchView() {
  let text = recall("q") ?? "";
  let query = text.trim();
  let typing = null;
  let complete = false; // whether the page shows a finished search for this query
  let broker = null; // the latest search of the broker, and when it is next `due`
  const starts = () => recallAll("before"); // where each page after the first begins

  // The server searches for a limited time, and returns where to continue. A new search shows its
  // results as they arrive, and a repeated one when it has them all.
  async function load(superseded, showEarly) {
    const all = new Map();
    let next = { before: starts().at(-1) };
    const found = (searching) => ({ query, sessions: [...all.values()], before: next.before, searching, broker });
    do {
      next = await ask("sessions", { q: query, before: next.before });
      if (superseded()) return null;
      for (const each of next.sessions) all.set(each.session, each);
      if (!complete) showEarly(found(true));
    } while (next.cut_short);
    if (query && !starts().length && !(broker?.due > performance.now())) {
      // Reading the broker's streams is expensive, so it gets at most a tenth of the time.
      const began = performance.now();
      const answer = await ask("unreceived", { q: query });
      if (superseded()) return null;
      broker = { ...answer, due: began + 10 * (performance.now() - began) };
    }
    complete = true;
    return found(false);
  }

  function go(before) {
    clearTimeout(typing);
    [query, complete, broker] = [text.trim(), false, null];
    remember({ before });
    refresh();
  }

  function oninput(event) {
    text = event.target.value;
    remember({ q: text });
    clearTimeout(typing);
    typing = setTimeout(() => location.hash.startsWith("#/sessions?") && go([]), TYPING_MS);
  }

  function onsubmit(event) {
    event.preventDefault();
    go([]);
  }

  const button = (label, pages) => h("button", { key: label, onclick: () => go(pages) }, label);
  const nothing = ({ query, searching, broker }) => {
    if (searching) return "Searching…";
    if (!query) return "No sessions in this ledger.";
    const inBroker = broker && !broker.warning && !broker.messages.length ? ", or among the broker's newest messages," : "";
    return `No ${starts().length ? "other " : ""}session in this ledger${inBroker} matches “${query}”. Case matters.`;
  };
  const draw = (found, { now }) => [list(found, now), found.broker && unreceived(found, now)];
  const list = ({ query, sessions, before, searching, broker }, now) =>
    section("Sessions", "A session is all that one task caused. The latest activity comes first.",
      h("form", { onsubmit, role: "search" },
        h("input", {
          type: "search", value: text, oninput, maxlength: 1024, "aria-label": "Search sessions",
          placeholder: "An id, a key, a subject, or a pattern such as orders.*",
        })),
      sessions.length
        ? h("div.card", table(["Session", "State", "First message", "Key", "#Messages", "#Started"],
            sessions.map((each) => row(each, query, now)), "wide"))
        : empty(nothing({ query, searching, broker })),
      h("div.actions",
        starts().length > 0 && button("Back", starts().slice(0, -1)),
        searching
          ? sessions.length > 0 && h("span.note", "Searching…")
          : before !== null && button(query ? "Search further" : "Older", [...starts(), before])));
  return { load, draw };
}

function unreceived({ sessions, broker: { messages, warning } }, now) {
  const rows = messages.filter(({ session }) => !sessions.some((each) => each.session === session)).map((each) => ({
    key: each.session,
    cells: [
      sessionLink(each.session),
      each.agents.join(", ") || "no agent",
      [h("code", each.subject), h("div.note.clip", each.preview)],
      each.key && h("code", each.key),
      each.time > now ? "delayed" : ago(each.time, now),
    ],
  }));
  return (warning || rows.length > 0) && section("In the broker", "No agent of this ledger has taken these. A delayed one is still in the outbox.",
    warning && h("p.banner.warn", warning),
    rows.length > 0 && h("div.card", table(["Session", "Waits for", "Message", "Key", "#Stored"], rows, "wide")));
}

const row = (each, query, now) => ({
  key: each.session,
  cells: [
    sessionLink(each.session, query),
    [badge(each.state), each.state === "waiting" && each.waiting_for.slice(0, 1).map((first) => h("div.note", pending(first)))],
    [h("code", each.subject), h("div.note.clip", each.preview)],
    [
      each.key && h("code", each.key === each.matched ? h("mark", each.key) : each.key),
      each.matched && ![each.key, each.subject].includes(each.matched) &&
        h("div.note", "includes ", h("mark", each.matched)),
    ],
    number(each.messages),
    ago(each.time, now),
  ],
});
