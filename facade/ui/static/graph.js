// Agents and subjects, with the traffic on each edge and the stopped cycles highlighted.

import { h, svg } from "./dom.js";
import { layOut } from "./layout.js";
import { count, tone } from "./parts.js";

const LONGEST_LABEL = 26;
const HALF_HEIGHT = 15;
const SMALLEST_SCALE = 0.75;
const compact = new Intl.NumberFormat("en", { notation: "compact" });

export function graph(traffic, agents) {
  const nodes = new Map();
  const node = ({ kind, name }) => {
    const key = `${kind} ${name}`;
    const label = name.length > LONGEST_LABEL ? `${name.slice(0, LONGEST_LABEL - 1)}…` : name;
    const width = label.length * 7.4 + (kind === "agent" ? 42 : 24);
    if (!nodes.has(key)) nodes.set(key, { key, kind, name, label, width });
    return nodes.get(key);
  };
  const edges = traffic.edges.map((edge) => ({ ...edge, from: node(edge.start), to: node(edge.end) }));
  for (const edge of edges) if (edge.stopped) edge.from.stopped = edge.to.stopped = true;
  const { width, height } = layOut([...nodes.values()], edges);
  const busiest = Math.max(...edges.map((edge) => edge.messages), 1);
  const routes = edges.map((edge) => (edge.back ? backward : forward)(edge));
  const taken = [];
  const states = new Map(agents.map((agent) => [agent.name, agent.state]));
  const style = `max-width: ${width}px; min-width: ${width * SMALLEST_SCALE}px`;
  return h("div.card.scroller",
    svg("svg.graph", { viewBox: `0 0 ${width} ${height}`, style, "aria-label": "Traffic between agents" },
      svg("defs", arrowHead("arrow"), arrowHead("arrow-stopped")),
      edges.map((edge, n) => drawEdge(edge, routes[n][0], busiest)),
      edges.map((edge, n) => drawNumber(edge, routes[n][1], taken)), // last, so that no line crosses them
      [...nodes.values()].map((each) => drawNode(each, states.get(each.name)))));
}

const arrowHead = (id) =>
  svg("marker", { id, refX: 2, refY: 4, markerWidth: 8, markerHeight: 8, orient: "auto", markerUnits: "userSpaceOnUse" },
    svg("path", { d: "M0 0L8 4L0 8z" }));

function bend([x1, y1], [x2, y2]) {
  const middle = (x1 + x2) / 2;
  return `C${middle} ${y1} ${middle} ${y2} ${x2} ${y2}`;
}

// Points on such a bend, the best for a number first.
const along = ([x1, y1], [x2, y2]) =>
  [0.65, 0.5, 0.35, 0.8, 0.2, 0.88, 0.12].map((t) =>
    [x1 + (x2 - x1) * (1.5 * t * (1 - t) + t ** 3), y1 + (y2 - y1) * t * t * (3 - 2 * t)]);

// The first spot that is clear of the numbers placed so far. With none, only the tooltip has it.
function claim(spots, text, taken) {
  const half = text.length * 3.5 + 2;
  const clear = ([x, y]) => taken.every((other) => Math.abs(x - other.x) > half + other.half || Math.abs(y - other.y) > 17);
  const spot = spots.find(clear);
  if (spot) taken.push({ x: spot[0], y: spot[1], half });
  return spot;
}

// The path of an edge, and the spots where its number may go.
function forward({ from, to, via }) {
  let at = [from.x + from.span / 2, from.y];
  let path = `M${from.x + from.width / 2} ${from.y}H${at[0]}`;
  const spots = [];
  for (const place of [...via, to]) {
    const next = [place.x - place.span / 2 - 7, place.y];
    path += bend(at, next);
    // Where many edges meet, their numbers stay apart only at their other ends.
    if (place.feeders.length > 3) spots.unshift([at[0] + 8, at[1]], ...along(next, at));
    else spots.unshift(...(from.out.length > 3 ? [[next[0] - 8, next[1]]] : []), ...along(at, next));
    at = [place === to ? to.x - to.width / 2 - 7 : place.x + place.span / 2, place.y];
    path += `H${at[0]}`;
  }
  return [path, spots];
}

function backward({ from, to, via }) {
  const [first, last] = [via.at(-1), via[0]];
  let at = [from.x - 24, first.y];
  let path = `M${from.x} ${from.y + HALF_HEIGHT}Q${from.x} ${first.y} ${at.join(" ")}`;
  const spots = [];
  for (const place of via.slice(0, -1).reverse()) {
    const next = [place.x + 24, place.y];
    path += bend(at, next);
    spots.unshift(...along(at, next));
    at = next;
  }
  return [`${path}Q${to.x} ${last.y} ${to.x} ${to.y + HALF_HEIGHT + 7}`, spots];
}

function drawEdge({ from, to, messages, stopped }, d, busiest) {
  const thickness = 1.2 + (1.8 * Math.log1p(messages)) / Math.log1p(busiest);
  return svg("g.edge", { key: `${from.key} ${to.key}`, class: stopped && "stopped" },
    svg("title", `${from.name} → ${to.name}: ${count(messages, "message")}`),
    svg("path", { d, "stroke-width": thickness, "marker-end": `url(#arrow${stopped ? "-stopped" : ""})` }));
}

function drawNumber({ from, to, messages, stopped }, spots, taken) {
  const text = compact.format(messages);
  const spot = messages > 0 && claim(spots, text, taken);
  return spot && svg("text.number", { key: `count ${from.key} ${to.key}`, class: stopped && "stopped", x: spot[0], y: spot[1] }, text);
}

function drawNode({ key, kind, name, label, width, x, y, stopped }, state) {
  const href = kind === "subject" && `#/sessions?${new URLSearchParams({ q: name })}`;
  const isAgent = kind === "agent";
  return svg(href ? "a.node" : "g.node",
    { key, href, class: stopped ? `${kind} stopped` : kind, transform: `translate(${x} ${y})` },
    svg("title", isAgent && state ? `${name}: ${state}` : name),
    svg("rect", { x: -width / 2, y: -HALF_HEIGHT, width, height: 2 * HALF_HEIGHT, rx: isAgent ? 7 : HALF_HEIGHT }),
    isAgent && svg("circle", { class: tone(state), cx: 15 - width / 2, r: 4 }),
    svg("text", { x: isAgent ? 8 : 0 }, label));
}
