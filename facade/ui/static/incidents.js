// Incidents: why something was stopped, the evidence, and what is held.

import { recall } from "./address.js";
import { pager, panel } from "./controls.js";
import { incidentButtons, intentField } from "./decisions.js";
import { h } from "./dom.js";
import { heldMessages } from "./held.js";
import { ask } from "./live.js";
import { ago, badge, count, empty, facts, number, section, sessionLink, settlement, short, tone } from "./parts.js";

export function incidentsView(id) {
  if (id) {
    const payloads = new Map();
    return {
      load: () => ask(`incidents/${id}/messages`, { page: recall("page") }),
      draw: (list, { now }) => [
        section("Incident", id, incidentCard(list.incident, now, true)),
        list.incident.held > 0 && heldMessages(list, payloads),
      ],
    };
  }
  return {
    load: () => ask("incidents", { page: recall("page") }),
    draw: ({ open, settled, ...paging }, { now }) => [
      section("Open", "Held until someone decides. Nothing held is lost.",
        open.length ? open.map((each) => incidentCard(each, now)) : empty("No incident is open in this ledger."),
        h("div.actions", pager(paging))),
      settled.length > 0 &&
        section("Closed", "The latest decisions.", settled.map((each) => incidentCard(each, now))),
    ],
  };
}

// On its `ownPage`, the evidence is in sight, and the held messages follow the card.
export function incidentCard(incident, now, ownPage = false) {
  const { id, kind, state, evidence } = incident;
  const pending = incident.closed === null;
  const cycle = evidence.cycle;
  const reason = cycle ? incident.reason.replace(`${cycle}: `, "") : incident.reason;
  const others = new Set(incident.messages.map((each) => each.reason)).size > 1;
  const details = [evidenceOf(incident, ownPage), state === "open" && incident.whole_session && intentField(id)];
  return h("article.card.incident", { key: id, class: pending ? tone(kind) : "calm", "data-kind": kind },
    h("div.title",
      badge(kind),
      state !== "open" && badge(state),
      h("h3", cycle ?? [incident.agent, incident.subject && [h("span.note", " on "), incident.subject]]),
      h("span.note", ago(incident.closed ?? incident.opened, now))),
    h("p.reason", reason),
    "happened" in evidence && h("p", `A person said ${settlement(evidence.happened)}.`),
    others && !ownPage && h("p", h("a", { href: `#/incidents/${id}` }, "Its messages were held for different reasons.")),
    ownPage
      ? details
      : panel(short(id), incident.held ? `Evidence, and ${count(incident.held, "held message")}` : "Evidence", details),
    pending && incidentButtons(incident));
}

function evidenceOf({ id, session, tenant, evidence, messages, held, reason }, ownPage) {
  const { setting, growth, repeated, traceback, effect, idempotency_key, intent, score, latest } = evidence;
  const path = (steps) => steps && h("ol", steps.map((step) => h("li", step)));
  const heldMessage = (each) =>
    h("li", h("span.note", `${each.subject} → ${each.agent}${each.tenant ? ` for ${each.tenant}` : ""}, in `, sessionLink(each.session)),
      each.reason !== reason && h("p", each.reason),
      h("pre", each.preview));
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
    ["Held", held > 0 && !ownPage && [
      h("ol", messages.map(heldMessage)),
      h("a", { href: `#/incidents/${id}` }, held > 1 ? `See all ${number(held)} in full, and decide one by one` : "See it in full"),
    ]],
  ]);
}
