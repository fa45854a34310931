// Messages on a shared time axis, each with its attempts, steps, calls and effects below it.

import { recallAll, remember, toggle } from "./address.js";
import { h } from "./dom.js";
import { redraw, refresh } from "./live.js";
import { badge, clock, count, duration, empty, facts, number, sessionLink, settlement, short, sum, tone } from "./parts.js";

const PARTS_IN_SIGHT = 5;

export function waterfall({ lines, start, end, page }) {
  if (!lines.length) return empty("No message to show.");
  const length = Math.max(end - start, 0.001);
  const place = (time) => Math.min(100, Math.max(0, ((time - start) / length) * 100));
  const bar = (from, to, className) =>
    h("span.bar", { class: className, style: `left: ${place(from)}%; width: ${place(to) - place(from)}%` });
  const draw = (line) => (line.type === "fold" ? fold(line, page, bar) : message(line, bar, end));
  return h("div.card.waterfall",
    h("div.line", h("span.name"), h("span.axis", [0, 0.5, 1].map((share) => h("span", duration(length * share))))),
    lines.map(draw));
}

const row = (tag, attributes, indent, name, bars, note) =>
  h(tag, attributes,
    h("span.name", { style: `--depth: ${indent}` }, name), h("span.track", bars), h("span.note", note));

function fold({ key, indent, unfolded, agent, subject, subjects, states, descendants, found, start, end }, page, bar) {
  const counts = Object.entries(states);
  const worst = ["held", "running", "waiting", "done"].find((state) => state in states);
  const onclick = () => {
    remember({ page });
    toggle("unfolded", key);
    refresh();
  };
  return row("button.line.fold", { key, onclick, "aria-expanded": String(unfolded) }, indent,
    [
      h("b", `${unfolded ? "▾" : "▸"} ${number(sum(counts, ([, n]) => n))} × ${agent ?? "published"}`),
      h("code", subjects > 1 ? count(subjects, "subject") : subject),
      h("span.note", counts.map(([state, n]) => `${number(n)} ${state}`).join(", "),
        descendants > 0 && `, and ${number(descendants)} that they caused`),
      found > 0 && h("mark", `${number(found)} found`),
    ],
    bar(start, end, tone(worst)), duration(end - start));
}

function message({ key, indent, message: m, left_out, found }, bar, end) {
  const inspected = recallAll("inspected").includes(key);
  const last = m.finished ?? (["running", "waiting"].includes(m.state) ? end : (m.events.at(-1)?.time ?? m.time));
  const began = m.started ?? (m.state === "running" ? m.time : last);
  const copies = sum(m.duplicates, (each) => each.count);
  const parts = partsOf(m, last);
  const shown = inspected ? parts : parts.slice(-PARTS_IN_SIGHT);
  const earlier = left_out + parts.length - shown.length;
  const onclick = () => redraw(toggle("inspected", key));
  const part = ({ kind, name, state, from, to }) =>
    row("div.line.part", {}, indent + 1,
      [h("span.note", kind), h("span", { title: name }, name), state !== "done" && state !== kind && state && badge(state)],
      bar(from, to, state === "done" ? "busy" : tone(state)), to > from && duration(to - from));
  return h("div.message", { key },
    row("button.line", { onclick, "aria-expanded": String(inspected) }, indent,
      [
        m.agent && h("b", m.agent),
        h("code", m.subject),
        found && h("mark", m.key ?? "found"),
        m.state !== "done" && badge(m.state),
        copies > 0 && h("span.note", `${count(copies, "duplicate")} stopped`),
      ],
      [bar(m.time, began, "queued calm"), bar(began, last, tone(m.state))],
      last > began && duration(last - began)),
    earlier > 0 && row("div.line.part", {}, indent + 1, h("span.note", `${number(earlier)} earlier`)),
    shown.map(part),
    inspected && h("div.inspection", inspection(m)));
}

function partsOf({ steps, calls, effects, events }, last) {
  const span = (kind) => ({ name, key, state = "done", started, finished }) =>
    ({ kind, name: key ? `${name} (key ${key})` : name, state, from: started, to: state === "running" ? last : Math.min(finished ?? started, last) });
  return [
    ...steps.map(span("step")),
    ...calls.map(span("call")),
    ...effects.map(span("effect")),
    ...events.filter(({ kind, detail }) => kind !== "drift" || detail.action !== "none").map(eventPart),
  ].sort((a, b) => a.from - b.from);
}

function eventPart({ kind, time, detail }) {
  if (kind === "failed") {
    return { kind: `attempt ${detail.attempt}`, name: detail.reason, state: kind, from: detail.started, to: time };
  }
  const effect = (name, state) => ({ kind: "effect", name, state, from: time, to: time });
  if (kind === "effect_skipped") return effect(`${detail.name} (key ${detail.key}), done earlier`, "skipped");
  if (kind === "settled") return effect(`${detail.name}: a person said ${settlement(detail.happened)}`, kind);
  const names = { takeover: "its process was lost", postponed: `for ${duration(detail.seconds ?? 0)}` };
  const asked = { pin: "pin asked for", replan: "new plan asked for" };
  const name = names[kind] ?? detail.reason ?? detail.call ?? detail.cycle ?? asked[detail.action] ?? detail.action ?? detail.name;
  return { kind, name, state: kind, from: time, to: time };
}

const inspection = (m) =>
  facts([
    ["Message", h("code", m.id)],
    ["Sent", `by ${m.sender} at ${clock(m.time)}, hop ${m.hop}`],
    ["Key", m.key && h("code", m.key)],
    ["Attempts", m.attempts > 1 && m.attempts],
    ["Reason", m.reason],
    ["Due", m.due && clock(m.due)],
    ["Incident", m.incident && h("a.id", { href: `#/incidents/${m.incident}` }, short(m.incident))],
    ["Duplicate in", m.duplicate_of && sessionLink(m.duplicate_of)],
    ["Duplicates", m.duplicates.length > 0 && m.duplicates.map((each) =>
      h("div", `${number(each.count)} from ${each.sender}, stopped by the ${each.layer}`))],
    ["Payload", m.preview && h("pre", m.preview)],
    ...m.effects.map(({ name, key, state, result }) => ["Effect", [
      h("code", name), key && [" with key ", h("code", key)], `, ${state.replace("_", " ")}`, result !== null && h("pre", result),
    ]]),
  ]);
