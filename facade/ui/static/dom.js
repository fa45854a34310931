// Build elements, and update the page without losing focus, selection or scroll position.
// Strings only ever become text nodes and attribute values.

export const h = (tag, ...rest) => build(document.createElement.bind(document), tag, rest);
export const svg = (tag, ...rest) =>
  build((name) => document.createElementNS("http://www.w3.org/2000/svg", name), tag, rest);

const HANDLERS = ["onclick", "oninput", "onsubmit"];

// `tag` is "name.class.class". Attributes are optional; `key` names an element among its siblings.
function build(create, tag, children) {
  const [name, ...classes] = tag.split(".");
  const element = create(name);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [attribute, value] of Object.entries(attributes)) {
    if (isAbsent(value)) continue;
    if (attribute === "class") classes.push(value);
    else if (attribute === "style") element.style.cssText = value;
    else if (attribute === "key" || HANDLERS.includes(attribute)) element[attribute] = value;
    else element.setAttribute(attribute, value === true ? "" : value);
  }
  if (classes.length) element.setAttribute("class", classes.join(" "));
  element.append(...present(children));
  return element;
}

const isAbsent = (value) => value === undefined || value === null || value === false;
const present = (children) => [children].flat(Infinity).filter((each) => !isAbsent(each));
const identity = (node) => `${node.nodeName} ${node.key ?? node.classList?.[0] ?? ""}`;

// Make `parent` hold `children`, keeping every node that is still wanted where it is. Focus,
// selection, scroll positions, typed text and open panels all live in those nodes.
export function patch(parent, children) {
  const unclaimed = new Map();
  for (const node of parent.childNodes) {
    if (!unclaimed.has(identity(node))) unclaimed.set(identity(node), []);
    unclaimed.get(identity(node)).push(node);
  }
  const pairs = present(children).map((fresh) => [unclaimed.get(identity(fresh))?.shift(), fresh]);
  for (const nodes of unclaimed.values()) nodes.forEach((node) => node.remove());
  let next = parent.firstChild;
  for (const [kept, fresh] of pairs) {
    if (kept) update(kept, fresh);
    if (kept && kept === next) next = next.nextSibling;
    else parent.insertBefore(kept ?? fresh, next);
  }
}

function update(node, fresh) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== fresh.data) node.data = fresh.data;
    return;
  }
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else if (name === "style") node.style.cssText = fresh.style.cssText;
    else node.setAttribute(name, value);
  }
  for (const handler of HANDLERS) node[handler] = fresh[handler];
  patch(node, [...fresh.childNodes]);
}
