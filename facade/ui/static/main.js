// The address's fragment chooses the view.

import { h } from "./dom.js";
import { incidentsView } from "./incidents.js";
import { show } from "./live.js";
import { overviewView } from "./overview.js";
import { capped } from "./parts.js";
import { rulesView } from "./rules.js";
import { searchView } from "./search.js";
import { sessionView } from "./session.js";
import { waitsView } from "./waits.js";

const PAGES = {
  overview: { title: "Overview", view: overviewView },
  incidents: { title: "Incidents", view: incidentsView },
  waits: { title: "Waits", view: waitsView },
  sessions: { title: "Sessions", view: (id) => (id ? sessionView(id) : searchView()) },
  rules: { title: "Dedup rules", view: rulesView },
};

function header(page, pulse, trouble) {
  document.title = `${pulse?.incidents ? `(${pulse.incidents}) ` : ""}${PAGES[page].title} · Fiamme`;
  const links = Object.entries(PAGES).map(([name, { title }]) =>
    h("a", { href: `#/${name}`, "aria-current": name === page && "page" },
      title,
      name === "incidents" && pulse?.incidents > 0 && h("span.count", pulse.incidents),
      name === "waits" && pulse?.waits > 0 && h("span.count.warn", capped(pulse.waits))));
  return [
    h("a.brand", { href: "#/overview" }, h("img", { src: "static/flame.svg", alt: "" }), "Fiamme"),
    h("nav", links),
    pulse && h("span.source", { class: trouble ? "bad" : "good" },
      trouble ? "not updating" : `${pulse.namespace} · ${pulse.database}`),
  ];
}

function route() {
  const [, name, id] = location.hash.match(/^#\/(\w+)(?:\/(\w+))?/) ?? [];
  const page = Object.hasOwn(PAGES, name) ? name : "overview";
  const view = PAGES[page].view(id);
  show(view, (pulse, trouble) => header(page, pulse, trouble));
}

window.addEventListener("hashchange", route);
route();
