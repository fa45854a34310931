// A chart of a session's drift from its intent, message by message. Marks on the line show what
// the drift rule asked for. Marks above it show the pins that handlers made.

import { h, svg } from "./dom.js";
import { clock } from "./parts.js";

const HEIGHT = 166;
const MARGIN = { left: 34, right: 12, top: 28, bottom: 12 };
const MARKS = {
  pin: { tone: "warn", sign: "●", meaning: "pin asked for", shape: "M-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0" },
  replan: { tone: "bad", sign: "▲", meaning: "new plan asked for", shape: "M0-7L7 5H-7z" },
  halt: { tone: "bad", sign: "■", meaning: "halted", shape: "M-6-6H6V6H-6z" },
};
const PINNED = { tone: "good", sign: "◆", meaning: "intent pinned", shape: "M0-6L5 0L0 6L-5 0z" };

export function driftChart(points) {
  const width = Math.min(1200, window.innerWidth - 64);
  const x = (index) => MARGIN.left + ((index + 0.5) / points.length) * (width - MARGIN.left - MARGIN.right);
  const y = (score) => MARGIN.top + (1 - score) * (HEIGHT - MARGIN.top - MARGIN.bottom);
  const level = (score) => [
    svg("line", { x1: MARGIN.left, x2: width, y1: y(score), y2: y(score) }),
    svg("text", { x: MARGIN.left - 8, y: y(score) }, score),
  ];
  const mark = ({ time, score, action }, index) =>
    svg("path.mark", {
      class: MARKS[action]?.tone ?? "busy",
      d: MARKS[action]?.shape ?? "M-3 0a3 3 0 1 0 6 0a3 3 0 1 0-6 0",
      transform: `translate(${x(index)} ${y(score)})`,
      "data-action": action,
    }, svg("title", `${clock(time)}: ${score.toFixed(2)}, ${MARKS[action]?.meaning ?? "on task"}`));
  const pinned = ({ pins }, index) =>
    pins > 0 && svg("path.mark", {
      class: PINNED.tone,
      d: PINNED.shape,
      transform: `translate(${x(index)} 8)`,
      "data-pins": pins,
    }, svg("title", pins > 1 ? `${PINNED.meaning} ${pins} times` : PINNED.meaning));
  return h("div.card",
    svg("svg.drift", { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": `Drift, now ${points.at(-1).score}` },
      [0, 0.5, 1].map(level),
      svg("polyline", { points: points.map(({ score }, index) => `${x(index)},${y(score)}`).join(" ") }),
      points.map(mark),
      points.map(pinned)),
    h("div.legend", [PINNED, ...Object.values(MARKS)].map(({ tone, sign, meaning }) =>
      h("span", h("b", { class: tone }, sign), ` ${meaning}`))));
}
