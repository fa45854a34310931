// The dedup rules in force, and what each has stopped.

import { panel } from "./controls.js";
import { h } from "./dom.js";
import { ask } from "./live.js";
import { ago, badge, duration, number, section, sessionLink, table } from "./parts.js";

export const rulesView = () => ({
  load: () => ask("rules"),
  draw: (rules, { now }) =>
    section("Dedup rules", "The most specific pattern wins. Counts reach back as far as each rule's retention.",
      rules.map((rule) => ruleCard(rule, now))),
});

const figure = (label, value) => h("div.figure", h("span.label", label), h("strong", value));

function ruleCard({ name, pattern, dedup_window, retention, retired, stopped, latest }, now) {
  const copy = ({ time, layer, subject, sender, session }) => ({
    key: `${time} ${layer} ${session}`,
    cells: [h("code", subject), sender, layer, sessionLink(session), ago(time, now)],
  });
  return h("article.card.rule", { key: name },
    h("div.title", h("h3", pattern ? h("code", pattern) : "Default"), retired && badge("retired")),
    h("div.figures",
      figure("Dedup window", dedup_window ? duration(dedup_window) : "off"),
      figure("Retention", duration(retention)),
      figure("Stopped by the broker", number(stopped.broker)),
      figure("Stopped by the inbox", number(stopped.inbox))),
    latest.length > 0 &&
      panel(name, "Latest duplicates",
        table(["Subject", "Sent by", "Stopped by", "Original's session", "#When"], latest.map(copy), "wide")));
}
