// The address's fragment chooses the view.

import { h } from "./dom.js";
import { incidentsView } from "./incidents.js";
import { show } from "./live.js";
import { overviewView } from "./overview.js";
import { rulesView } from "./rules.js";
import { searchView } from "./search.js";
import { sessionView } from "./session.js";

const PAGES = {
  overview: { title: "Overview", view: overviewView },
  incidents: { title: "Incidents", view: incidentsView },
  sessions: { title: "Sessions", view: (id, query) => (id ? sessionView(id) : searchView(query)) },
  rules: { title: "Dedup rules", view: rulesView },
};

function header(page, pulse, trouble) {
  document.title = `${pulse?.incidents ? `(${pulse.incidents}) ` : ""}${PAGES[page].title} · Fiamme`;
  const links = Object.entries(PAGES).map(([name, { title }]) =>
    h("a", { href: `#/${name}`, "aria-current": name === page && "page" },
      title,
      name === "incidents" && pulse?.incidents > 0 && h("span.count", pulse.incidents)));
  return [
    h("a.brand", { href: "#/overview" }, h("img", { src: "static/flame.svg", alt: "" }), "Fiamme"),
    h("nav", links),
    pulse && h("span.source", { class: trouble ? "bad" : "good" },
      trouble ? "not updating" : `${pulse.namespace} · ${pulse.database}`),
  ];
}

function route() {
  const [, name, id, query] = location.hash.match(/^#\/(\w+)(?:\/(\w+))?(?:\?(.*))?/) ?? [];
  const page = Object.hasOwn(PAGES, name) ? name : "overview";
  const view = PAGES[page].view(id, new URLSearchParams(query));
  show(view, (pulse, trouble) => header(page, pulse, trouble));
}

window.addEventListener("hashchange", route);
route();
