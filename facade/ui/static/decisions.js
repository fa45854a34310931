// The buttons that change something. Those that cannot be undone ask for confirmation.

import { h } from "./dom.js";
import { ask, redraw, refresh, toast } from "./live.js";
import { count, short } from "./parts.js";

// The state of the buttons, by incident or session id: { confirming, busy, error, intent }.
const states = new Map();

function stateOf(id) {
  if (!states.has(id)) states.set(id, {});
  return states.get(id);
}

async function decide(id, choice) {
  const state = Object.assign(stateOf(id), { busy: true, error: null });
  redraw();
  try {
    const intent = (choice.verb === "resume" && state.intent?.trim()) || undefined;
    await ask(`${choice.verb}/${id}`, {}, { happened: choice.happened, intent });
    toast(`${choice.done} ${short(id)}.`);
    await refresh();
    states.delete(id);
  } catch (error) {
    Object.assign(state, { busy: false, confirming: null, error: error.message });
  }
  redraw();
}

function buttons(id, choices, explanation) {
  const state = stateOf(id);
  const confirm = (label) => {
    state.confirming = label;
    redraw();
  };
  // Ignore the second click of a double click: it would land on the button that replaced this one.
  const button = (label, className, act) =>
    h("button", { key: label, class: className, disabled: state.busy, onclick: (e) => e.detail < 2 && act() }, label);
  const offer = (choice) =>
    button(choice.label, choice.class, () => (choice.warning ? confirm(choice.label) : decide(id, choice)));
  const pending = choices.find((choice) => choice.label === state.confirming);
  const content = pending
    ? [
        h("span.warning", pending.warning),
        button("Confirm", pending.verb === "cancel" ? "danger" : "primary", () => decide(id, pending)),
        button("Back", null, () => confirm(null)),
      ]
    : [choices.map(offer), explanation && h("span.note", explanation)];
  return h("div.actions", content, state.error && h("p.banner.bad", { role: "alert" }, state.error));
}

const resume = { verb: "resume", label: "Resume", done: "Resumed", class: "primary" };
const cancel = (label, warning) => ({ verb: "cancel", label, done: "Cancelled", warning });
const resolve = (happened, label, warning) =>
  ({ verb: "resume", happened, label, done: "Resolved", warning });
const cancelSession = cancel("Cancel session", "End the session, and skip all that is left of it?");

const AFTER_RESUME = {
  loop: "If it still loops after resuming, it stops again.",
  budget: "Resuming gives it a fresh allowance.",
  drift: "Resuming measures its drift afresh.",
  failed: "Resuming tries again. Finished steps and effects are not repeated.",
  invalid: "Mend the handler's type first, or it stops again.",
};

export function incidentButtons(incident) {
  const { id, kind } = incident;
  if (incident.state === "observed") {
    const dismiss = { verb: "resume", label: "Dismiss", done: "Dismissed" };
    return buttons(id, [dismiss, incident.whole_session && cancelSession].filter(Boolean),
      ["unattended", "overdue"].includes(kind)
        ? "Nothing is held. It closes by itself when the work moves."
        : "Only observed: nothing was stopped.");
  }
  const drop = incident.whole_session
    ? cancelSession
    : cancel("Cancel", incident.held ? `Skip ${count(incident.held, "held message")} for good?` : "Close it?");
  if (kind === "stale") {
    const warning = "Handle these again? They may have been handled before.";
    return buttons(id, [{ ...resume, warning }, drop], "The inbox no longer knows whether they are repeats.");
  }
  if (kind === "diverged") {
    const warning = "Take the new path? It may repeat what an earlier attempt did.";
    return buttons(id, [{ ...resume, warning }, drop], "Compare the two paths, or deploy the earlier code again.");
  }
  if (kind !== "in_doubt") return buttons(id, [resume, drop], AFTER_RESUME[kind]);
  return buttons(id, [
    resolve(true, "It happened", "Record the effect as done, and go on without running it?"),
    resolve(false, "It did not happen", "Run the effect again? If it did happen, that makes twice."),
    drop,
  ], "Look on the other side first.");
}

export const sessionButtons = (id) => buttons(id, [cancelSession]);

export function intentField(id) {
  const state = stateOf(id);
  const oninput = (event) => (state.intent = event.target.value);
  return h("label.field", "Correct the intent before resuming (optional)",
    h("input", { type: "text", value: state.intent, oninput }));
}
