// A view keeps its page, folds and search in the address, so that a reload or a link restores them.

const parameters = () => new URLSearchParams(location.hash.split("?")[1]);

export const recall = (name) => parameters().get(name);
export const recallAll = (name) => parameters().getAll(name);

// A value is text, a number, a list, or null for none.
export function remember(changes) {
  const all = parameters();
  for (const [name, value] of Object.entries(changes)) {
    all.delete(name);
    for (const each of [value ?? []].flat()) all.append(name, each);
  }
  history.replaceState(null, "", `${location.hash.split("?")[0] || "#/overview"}?${all}`.replace(/\?$/, ""));
}

export function toggle(name, item, on = !recallAll(name).includes(item)) {
  remember({ [name]: [...recallAll(name).filter((each) => each !== item), ...(on ? [item] : [])] });
}
