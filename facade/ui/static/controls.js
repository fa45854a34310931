// Controls whose state is kept in the address.

import { recallAll, remember, toggle } from "./address.js";
import { h } from "./dom.js";
import { refresh } from "./live.js";

export const change = (label, changes, disabled) =>
  h("button", { key: label, disabled, onclick: () => refresh(remember(changes)) }, label);

export const pager = ({ page, pages }) => pages > 1 && [
  change("Previous", { page: page - 1 }, page === 0),
  change("Next", { page: page + 1 }, page === pages - 1),
  change("Last", { page: pages - 1 }, page === pages - 1),
  h("span.note", `Page ${page + 1} of ${pages}`),
];

export function panel(key, summary, ...content) {
  const open = recallAll("open").includes(key);
  const onclick = (event) => toggle("open", key, !event.currentTarget.parentNode.open);
  return h("details", { open }, h("summary", { onclick }, summary), content);
}
