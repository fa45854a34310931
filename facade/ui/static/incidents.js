// Incidents: why something was stopped, the evidence, and what is held.

import { incidentButtons, intentField } from "./decisions.js";
import { h } from "./dom.js";
import { ask, refresh } from "./live.js";
import { ago, badge, count, empty, facts, number, section, sessionLink, settlement, short, tone } from "./parts.js";

export function incidentsView(id) {
  let page = 0;
  if (id) {
    return {
      load: () => ask(`incidents/${id}`),
      draw: (incident, { now }) => section("Incident", id, incidentCard(incident, now, true)),
    };
  }
  const turn = (label, step) => h("button", { key: label, onclick: () => refresh((page += step)) }, label);
  return {
    load: () => ask("incidents", { page }),
    draw: ({ open, settled, more }, { now }) => [
      section("Open", "Held until someone decides. Nothing held is lost.",
        open.length ? open.map((each) => incidentCard(each, now)) : empty("No incident is open in this ledger."),
        h("div.actions", page > 0 && turn("Previous", -1), more && turn("Next", 1))),
      settled.length > 0 &&
        section("Closed", "The latest decisions.", settled.map((each) => incidentCard(each, now))),
    ],
  };
}

export function incidentCard(incident, now, unfolded = false) {
  const { id, kind, state, evidence } = incident;
  const pending = incident.closed === null;
  const cycle = evidence.cycle;
  const reason = cycle ? incident.reason.replace(`${cycle}: `, "") : incident.reason;
  return h("article.card.incident", { key: id, class: pending ? tone(kind) : "calm", "data-kind": kind },
    h("div.title",
      badge(kind),
      state !== "open" && badge(state),
      h("h3", cycle ?? [incident.agent, incident.subject && [h("span.note", " on "), incident.subject]]),
      h("span.note", ago(incident.closed ?? incident.opened, now))),
    h("p.reason", reason),
    "happened" in evidence && h("p", `A person said ${settlement(evidence.happened)}.`),
    h("details", { open: unfolded },
      h("summary", incident.held ? `Evidence, and ${count(incident.held, "held message")}` : "Evidence"),
      evidenceOf(incident),
      state === "open" && incident.whole_session && intentField(id)),
    pending && incidentButtons(incident));
}

function evidenceOf({ id, session, tenant, evidence, messages, held }) {
  const { setting, growth, repeated, traceback, effect, idempotency_key, intent, score, latest } = evidence;
  const path = (steps) => steps && h("ol", steps.map((step) => h("li", step)));
  const heldMessage = (each) =>
    h("li", h("span.note", `${each.subject} → ${each.agent}${each.tenant ? ` for ${each.tenant}` : ""}, in `, sessionLink(each.session)), h("pre", each.preview));
  return facts([
    ["Incident", h("a.id", { href: `#/incidents/${id}` }, short(id))],
    ["Session", session && sessionLink(session)],
    ["Tenant", tenant && h("code", tenant)],
    ["To allow it", setting && h("code", setting)],
    ["Effect", effect && [h("code", effect.name), effect.keyed > 0 && [" with key ", h("code", effect.key)]]],
    ["Idempotency key", idempotency_key && h("code", idempotency_key)],
    ["Intent", intent],
    ["Distance", score?.toFixed(2)],
    ["Latest", latest && h("pre", latest)],
    ["Each lap", growth?.length > 1 && `${growth.map(number).join(", ")} messages`],
    ["Last said", repeated && h("ol", repeated.map((each) =>
      h("li", h("span.note", `${each.from} → ${each.subject}`), h("pre", each.preview))))],
    ["Earlier attempts", path(evidence.recorded)],
    ["This attempt", path(evidence.attempted)],
    ["Traceback", traceback && h("pre", traceback)],
    ["Held", held > 0 && [
      h("ol", messages.map(heldMessage)),
      held > messages.length && h("span.note", `and ${number(held - messages.length)} more`),
    ]],
  ]);
}
