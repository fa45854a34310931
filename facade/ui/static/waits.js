// The questions that handlers wait on, and a person's answers to them.

import { recall } from "./address.js";
import { change } from "./controls.js";
import { h } from "./dom.js";
import { ask, redraw, refresh, toast } from "./live.js";
import { ago, clock, empty, facts, section, sessionLink } from "./parts.js";

const sending = new Set();

export const waitsView = () => ({
  load: () => ask("waits", { page: recall("page") }),
  draw: ({ waits, page, more, warning }, { now }) =>
    section("Waits", "Questions that handlers wait on, oldest first. The first answer counts.",
      warning && h("p.banner.warn", warning),
      waits.length ? waits.map((each) => card(each, now)) : empty("No handler in this ledger waits for an answer."),
      h("div.actions", page > 0 && change("Previous", { page: page - 1 }), more && change("Next", { page: page + 1 }))),
});

async function send(id, { name, key, tenant }, answer) {
  const question = `${name} ${key}${tenant ? ` for ${tenant}` : ""}`;
  redraw(sending.add(id));
  try {
    const { outcome, standing } = await ask("signal", {}, { name, key, tenant, answer });
    toast({
      answered: `Answered ${question}: ${answer.length > 100 ? `${answer.slice(0, 100)}…` : answer}`,
      duplicate: `Nothing changed: ${question} was answered already. This answer stands: ${standing}`,
      over: `Nothing was sent: no handler waits on ${question} any more. It timed out, or its work ended.`,
    }[outcome], outcome === "answered");
  } catch (error) {
    toast(`Error: ${error.message}.`, false);
  }
  await refresh();
  redraw(sending.delete(id));
}

function card({ id, wait, yes_or_no }, now) {
  const late = wait.due !== null && wait.due <= now;
  const disabled = sending.has(id);
  // The second click of a double click would land on the next question.
  const choice = (label, answer, className) =>
    h("button", { class: className, disabled, onclick: (e) => e.detail < 2 && send(id, wait, answer) }, label);
  const onsubmit = (event) => {
    event.preventDefault();
    send(id, wait, event.target.elements.answer.value);
  };
  return h("article.card.wait", { key: `${id} ${wait.session} ${wait.agent}` },
    h("div.title", h("h3", `${wait.name} `, h("code", wait.key)), h("span.note", ago(wait.opened, now))),
    wait.ask !== null && h("pre", wait.ask),
    facts([
      ["Asked by", [wait.agent, ", in ", sessionLink(wait.session)]],
      ["Tenant", wait.tenant && h("code", wait.tenant)],
      [late ? "Timed out" : "Times out", wait.due && clock(wait.due)],
    ]),
    !late && yes_or_no && h("div.actions", choice("Approve", "true", "primary"), choice("Refuse", "false")),
    !late && h("form.answer", { onsubmit },
      h("input", { name: "answer", required: true, autocomplete: "off", "aria-label": "Answer", placeholder: 'JSON, such as 12 or "yes"' }),
      h("button", { disabled }, "Send")));
}
