// The messages that one incident holds, each with its own buttons.

import { pager } from "./controls.js";
import { messageButtons } from "./decisions.js";
import { h } from "./dom.js";
import { ask, redraw, toast } from "./live.js";
import { count, facts, number, section, sessionLink, short, sum } from "./parts.js";

// `payloads` has the whole payloads that were asked for, by message id.
export function heldMessages(list, payloads) {
  const { incident, messages, reasons, resumes_whole } = list;
  const unlisted = incident.held - sum(reasons, ([, n]) => n);
  const showAll = ({ id }) => ask(`incidents/${incident.id}/messages/${id}`).then(
    (text) => redraw(payloads.set(id, text)),
    (error) => toast(`Error: ${error.message}.`, false));
  const card = (each) => h("article.card.held", { key: `${each.id} ${each.agent}` },
    facts([
      ["Message", [h("code", short(each.id)), ` on ${each.subject} → ${each.agent}, in `, sessionLink(each.session)]],
      ["Key", each.key && h("code", each.key)],
      ["Tenant", each.tenant && h("code", each.tenant)],
      ["Reason", each.reason],
      ["Payload", each.size > 0 && [
        h("pre", payloads.get(each.id) ?? each.preview),
        /…$|\ufffd/.test(each.preview) && !payloads.has(each.id) &&
          h("button", { onclick: () => showAll(each) }, `Show all ${count(each.size, "byte")}`),
      ]],
    ]),
    incident.closed === null && messageButtons(incident, each, !resumes_whole));
  return section(count(incident.held, "held message"), resumes_whole && `They resume together: ${resumes_whole}.`,
    reasons.length > 1 && h("ol.card.reasons",
      reasons.map(([reason, n]) => h("li", h("b", `${number(n)} × `), reason)),
      unlisted > 0 && h("li.note", `${number(unlisted)} for other reasons`)),
    h("div.actions", pager(list)),
    messages.map(card));
}
