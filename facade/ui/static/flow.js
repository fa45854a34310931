// What waits for a limit, a turn, a budget or a pause, and what has been spent today.

import { h } from "./dom.js";
import { clock, count, number, section, since, table } from "./parts.js";

const MOST_ROWS = 10;

const cause = ({ cause, limit, tenant, unit }) => ({
  limit: `the limit ${limit}`,
  turn: `the turn of tenant ${tenant}`,
  budget: tenant ? `the budget of tenant ${tenant}` : unit === "step" ? "budget that other steps have reserved" : "a budget",
  pause: "the end of its pause",
})[cause];

const firstRows = (titles, rows) =>
  h("div.card", table(titles, rows.slice(0, MOST_ROWS)),
    rows.length > MOST_ROWS && h("p.note", `and ${number(rows.length - MOST_ROWS)} more, in \`fiamme status --json\``));

export function waitingFor(queues, now) {
  const row = (each) => ({
    cells: [
      h("b", each.agent),
      [cause(each), each.until && h("span.note", ` until ${clock(each.until)}`)],
      count(each.count, each.unit),
      each.since && since(each.since, now),
    ],
  });
  // Many tenants' turns must not push a pause or a limit out of sight.
  const ordered = queues.toSorted((a, b) => (a.cause === "turn") - (b.cause === "turn"));
  return queues.length > 0 && section("Waiting", null, firstRows(["Agent", "Waits for", "#Queue", "#For"], ordered.map(row)));
}

export function spentToday(spending) {
  const by = (field, title) => {
    const totals = new Map();
    for (const each of spending.filter((each) => each[field])) {
      const [tokens, cost] = totals.get(each[field]) ?? [0, 0];
      totals.set(each[field], [tokens + each.tokens, cost + each.cost]);
    }
    const dearest = [...totals].sort(([, a], [, b]) => b[1] - a[1] || b[0] - a[0]);
    const rows = dearest.map(([name, figures]) => ({ key: name, cells: [h("b", name), ...figures.map(number)] }));
    return rows.length > 0 && firstRows([title, "#Tokens", "#Cost"], rows);
  };
  return spending.length > 0 && section("Spent today", null, by("agent", "Agent"), by("tenant", "Tenant"));
}
