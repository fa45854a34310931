// The first screen: what was stopped and why, and what is running.

import { h } from "./dom.js";
import { spentToday, waitingFor } from "./flow.js";
import { graph } from "./graph.js";
import { incidentCard } from "./incidents.js";
import { ask } from "./live.js";
import { ago, badge, capped, count, empty, number, section, sessionLink, since, sum, table, tile } from "./parts.js";

export const overviewView = () => ({
  load: () => ask("overview"),
  draw: ({ status, lost, incidents, running, traffic }, { now, waits }) => [
    h("div.lead", h("h1", headline(status, lost, waits)),
      status.problems.map((text) => h("p.banner.bad", text)),
      lost.map((each) => h("p.banner.warn", loss(each, now)))),
    tiles(status),
    h("div.columns", stopped(incidents, status.incidents, now), h("div.stack",
      section("Agents", null, status.agents.length
        ? h("div.card", table(["Agent", "State", "#Running", "#Waiting", "#Held"],
            status.agents.map((agent) => agentRow(agent, now))))
        : empty("No agent has run yet. Start one with `fiamme run`.")),
      waitingFor(status.waiting_for, now),
      spentToday(status.spent_today),
      running.length > 0 && section("Running now", "The oldest sessions with a message in hand.",
        h("div.card", table(["Session", "First message", "#Messages", "#Started"],
          running.map((session) => runningRow(session, now)), "wide"))))),
    traffic.edges.length > 0 && section("Traffic", trafficNote(traffic, now), graph(traffic, status.agents)),
  ],
});

const waiting = (agent) => agent.waiting + (agent.in_broker ?? 0);

const loss = ({ host, pid, seen, agents }, now) =>
  `Process ${pid} on ${host} was lost ${since(seen, now)} ago. Other replicas took over ${agents.join(", ")}, but none has started in its place.`;

function headline({ incidents, problems, agents, schedules }, lost, waits) {
  const live = agents.some((agent) => agent.state === "live");
  if (incidents.open) {
    return `${count(incidents.open, "incident")} ${incidents.open === 1 ? "needs" : "need"} a decision`;
  }
  const away = agents.filter((agent) => agent.state === "elsewhere");
  const ledgers = [...new Set(away.map((agent) => agent.ledger))].join(" and ");
  if (away.length && away.length === agents.length) return `No agent uses this ledger: look in ${ledgers}`;
  if (away.length && !problems.length) return `Nothing is held in this ledger, but agents also use ${ledgers}`;
  const stalled = incidents.observed > 0 || schedules.some((each) => each.overdue);
  if (problems.length || lost.length || stalled) return "Nothing is held, but something needs a look";
  if (waits) return h("a", { href: "#/waits" }, `${capped(waits)} ${waits === 1 ? "question waits" : "questions wait"} for an answer`);
  const paused = agents.filter((agent) => agent.paused);
  if (paused.length) return `Nothing is held, but ${count(paused.length, "agent")} ${paused.length === 1 ? "is" : "are"} paused`;
  if (!live) return "Nothing is held, and no agent is running";
  return "Nothing needs you";
}

function tiles({ agents, outbox, duplicates, incidents }) {
  const inState = (...states) => agents.filter((agent) => states.includes(agent.state)).length;
  const total = (field) => sum(agents, (agent) => agent[field] ?? 0);
  const unwell = inState("silent", "stuck");
  return h("div.tiles",
    tile("Held", number(total("held")), `in ${count(incidents.open, "incident")}`, total("held") > 0 && "bad"),
    tile("Running", number(total("running")), "messages in hand"),
    tile("Backlog", number(sum(agents, waiting)),
      `${number(total("in_broker"))} in the broker; ${number(total("delayed"))} more due later`),
    tile("Outbox", number(outbox.unsent), `unsent; ${number(outbox.delayed)} due later`),
    tile("Duplicates", number(duplicates.broker + duplicates.inbox),
      `stopped: broker ${number(duplicates.broker)}, inbox ${number(duplicates.inbox)}`),
    tile("Agents live", `${inState("live")} of ${agents.length - inState("elsewhere")}`,
      unwell ? `${unwell} silent or stuck` : `${inState("stopped")} stopped`, unwell > 0 && "bad"));
}

function stopped(incidents, { open, observed }, now) {
  const more = open + observed - incidents.length;
  return section("Stopped", more > 0 && h("a", { href: "#/incidents" }, `See ${number(more)} more`),
    incidents.length ? incidents.map((each) => incidentCard(each, now)) : empty(["No incident is open in this ledger. ", h("a", { href: "#/incidents" }, "See closed ones")]));
}

function agentRow(agent, now) {
  const figure = (value) => (value ? number(value) : h("span.note", "0"));
  return {
    key: agent.name,
    cells: [
      [h("b", agent.name), " ", h("span.note.patterns", agent.patterns.join(", "))],
      [badge(agent.state), " ", agent.paused && [badge("paused"), " "], h("span.note", activity(agent, now))],
      ...[agent.running, waiting(agent), agent.held].map(figure),
    ],
  };
}

function activity({ state, replicas, ledger }, now) {
  if (state === "elsewhere") return `in ${ledger}`;
  const alike = replicas.filter((replica) => replica.state === state);
  if (!alike.length) return null;
  if (state === "silent" || state === "stopped") {
    return `for ${since(Math.max(...alike.map((replica) => replica.seen)), now)}`;
  }
  const oldest = Math.min(...alike.map((replica) => replica.busy_since ?? Infinity));
  return [alike.length > 1 && `${alike.length} replicas`, oldest < now && `busy ${since(oldest, now)}`]
    .filter(Boolean).join(", ");
}

const runningRow = ({ session, subject, key, messages, time }, now) => ({
  key: session,
  cells: [sessionLink(session), [h("code", subject), " ", h("span.note", key)], number(messages), ago(time, now)],
});

function trafficNote({ messages, since: start, edges, left_out }, now) {
  return [
    `The newest ${count(messages, "message")} that agents received, over ${since(start, now)}.`,
    edges.some((edge) => edge.stopped) && " A stopped cycle is dashed and red.",
    left_out > 0 && ` Left out: ${count(left_out, "quiet edge")}.`,
  ];
}
