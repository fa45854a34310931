// The buttons that change something. Those that cannot be undone ask for confirmation.

import { h } from "./dom.js";
import { ask, redraw, refresh, toast } from "./live.js";
import { count, settlement, short } from "./parts.js";

// The state of the buttons, by incident, session or message: { confirming, busy, intent }.
const states = new Map();

function stateOf(id) {
  if (!states.has(id)) states.set(id, {});
  return states.get(id);
}

// `key` is the id of an incident or a session, or an incident's id, a slash and a message's id.
async function decide(key, { verb, happened }) {
  const [id, message] = key.split("/");
  const state = Object.assign(stateOf(key), { busy: true });
  redraw();
  try {
    const intent = (verb === "resume" && state.intent?.trim()) || undefined;
    const resolution = await ask(`${verb}/${id}`, { report: true }, { happened, intent, message });
    toast(resolution.changed ? changed(resolution, happened) : `Nothing changed: ${unchanged(resolution)}.`, resolution.changed);
    await refresh();
    states.delete(key);
  } catch (error) {
    toast(`Error: ${error.message}.`, false);
    Object.assign(state, { busy: false, confirming: null });
  }
  redraw();
}

function changed({ action, session, message, had_finished, incidents: [incident] }, happened) {
  const done = action === "resumed" ? "Resumed" : "Cancelled";
  if (message) return `${done} message ${short(message.id)}${message.others ? `, with ${message.others} more of its batch` : ""}.`;
  if (had_finished) return `Cancelled session ${short(session)}, but all that this ledger had of it was handled already.`;
  if (session) return `${done} session ${short(session)}.`;
  if (happened !== undefined) return `Settled ${short(incident.id)}: ${settlement(happened)}.`;
  if (incident.state === "observed" && action === "resumed") return `Dismissed ${short(incident.id)}.`;
  return `${done} ${short(incident.id)}, which held ${count(incident.held, "message")}.`;
}

function unchanged({ session, message, incidents: [incident] }) {
  if (session) return `session ${short(session)} was cancelled already`;
  if (incident.closed === null) return `the incident no longer holds message ${short(message.id)}, which is ${message.state}`;
  const said = settlement(incident.evidence.happened);
  return `incident ${short(incident.id)} was ${said ? `settled already, and a person said ${said}` : `${incident.state} already`}`;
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
  return h("div.actions", content);
}

const resume = { verb: "resume", label: "Resume", class: "primary" };
const cancel = (label, warning) => ({ verb: "cancel", label, warning });
const resolve = (happened, label, warning) =>
  ({ verb: "resume", happened, label, warning });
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
    const dismiss = { verb: "resume", label: "Dismiss" };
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

export function messageButtons({ id, kind }, message, resumable) {
  const warning = {
    stale: "Handle it again? It may have been handled before.",
    diverged: "Take the new path? It may repeat what an earlier attempt did.",
  }[kind];
  return buttons(`${id}/${message.id}`,
    [resumable && { ...resume, class: null, warning }, cancel("Cancel", "Skip this message for good?")].filter(Boolean));
}

export const sessionButtons = (id) => buttons(id, [cancelSession]);

export function intentField(id) {
  const state = stateOf(id);
  const oninput = (event) => (state.intent = event.target.value);
  return h("label.field", "Correct the intent before resuming (optional)",
    h("input", { type: "text", value: state.intent, oninput }));
}
