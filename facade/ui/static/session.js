// One session: its state, its budget and drift, and its waterfall.

import { recall, recallAll } from "./address.js";
import { change, pager } from "./controls.js";
import { sessionButtons } from "./decisions.js";
import { h } from "./dom.js";
import { driftChart } from "./drift.js";
import { incidentCard } from "./incidents.js";
import { ask } from "./live.js";
import { ago, badge, clock, count, duration, facts, number, pending, section, settlement } from "./parts.js";
import { waterfall } from "./waterfall.js";

export function sessionView(id) {
  const controls = (paging) =>
    h("div.actions",
      recall("only")
        ? change("Show all", { only: null, page: null })
        : change("Only unfinished, skipped or retried", { only: "trouble", page: null }),
      pager(paging));
  return {
    load: () => ask(`sessions/${id}`,
      { page: recall("page"), q: recall("q"), only_trouble: Boolean(recall("only")), unfolded: recallAll("unfolded") }),
    draw: (data, { now }) => {
      const { report, drift } = data;
      const open = report.incidents.filter((incident) => incident.closed === null);
      return [
        h("div.title", h("h1", report.subject ?? "Session"), badge(report.state)),
        open.length > 0 && section("Stopped", null, open.map((each) => incidentCard(each, now))),
        h("div.columns",
          section("About", null, about(report, now)),
          section("Budget", report.since_resume && "The limits count from when it was resumed.", budget(report, now))),
        drift.length > 0 && section("Drift", "Distance from the intent, from 0 to 1.", driftChart(drift)),
        section("Waterfall", `${count(data.messages, "message")}. Choose one to see more.`,
          controls(data.waterfall), waterfall(data.waterfall)),
      ];
    },
  };
}

function about(report, now) {
  const { session, state, key, intent, started, finished, verdict, duplicates, incidents } = report;
  const copies = duplicates.broker + duplicates.inbox;
  const waiting = [...report.waits.map(({ name, key }) => `a signal for ${name} ${key}`), ...report.waiting_for.map(pending)];
  const closed = incidents.filter((incident) => incident.closed !== null);
  const trace = report.trace_url
    ? h("a.id", { href: report.trace_url, target: "_blank", rel: "noreferrer" }, report.trace_id)
    : h("code", { title: "Set [telemetry] trace_url to make this a link" }, report.trace_id);
  return h("div.card.budget",
    facts([
      ["Waits for", waiting.length > 0 && waiting.slice(0, 10).map((text) => h("div", text))],
      ["Session", h("code", session)],
      ["Trace", trace],
      ["Tenant", report.tenant && h("code", report.tenant)],
      ["Key", key && h("code", key)],
      ["Intent", intent],
      ["Corrected to", report.corrected_intent],
      ["Started", started && [clock(started), ", ", ago(started, now)]],
      ["Took", finished && started && duration(finished - started)],
      ["Duplicates", copies > 0 && `${number(duplicates.broker)} stopped by the broker, ${number(duplicates.inbox)} by the inbox`],
      ["Verdict", verdict && state !== "held" && [`${verdict.state} `, ago(verdict.time, now), verdict.reason && `: ${verdict.reason}`]],
      ["Closed", closed.length > 0 && closed.map(({ id, kind, state, evidence }) =>
        h("div", h("a", { href: `#/incidents/${id}` }, `${kind.replace("_", " ")} incident`), `, ${settlement(evidence.happened) || state}`))],
    ]),
    ["running", "waiting", "parked"].includes(state) && sessionButtons(session));
}

function budget({ budget: whole, since_resume, limits, started, finished, verdict }, now) {
  const used = since_resume ?? whole;
  const spent = (label, name, limit) => meter(label, used[name], limit, number, since_resume && whole[name]);
  const resumed = verdict?.state === "resumed";
  return h("div.card.budget",
    spent("Messages", "messages", limits.max_messages),
    // The ledger does not know at which hop each branch was resumed.
    resumed ? h("div.title", h("span.label", "Hops in all"), number(whole.hops)) : meter("Hops", whole.hops, limits.max_hops),
    spent("Re-entries", "reentries", limits.max_reentries),
    spent("Tokens", "tokens", limits.max_tokens),
    spent("Cost", "cost", limits.max_cost),
    limits.max_age && started && meter("Age", (finished ?? now) - (resumed ? verdict.time : started), limits.max_age, duration));
}

// After a resume, `total` is all that was used, and `used` is what counts against the limit.
function meter(label, used, limit, format = number, total = null) {
  const counted = total === null || limit === null ? "" : `, and since the resume ${format(used)}`;
  const share = Math.min(1, used / limit || 0);
  return h("div", { key: label, class: share >= 1 ? "bad" : share >= 0.75 ? "warn" : "busy" },
    h("div.title", h("span.label", label),
      h("span", format(total ?? used), h("span.note", limit === null ? ", no limit" : `${counted} of ${format(limit)}`))),
    limit !== null && h("div.meter", h("div", { style: `width: ${share * 100}%` })));
}
