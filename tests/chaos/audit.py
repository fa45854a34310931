"""Comparing what the ledger and the outside world hold with what was published."""

from collections import Counter
from dataclasses import dataclass, field

from .pipeline import AGENTS


@dataclass
class Report:
    counts: dict[str, int] = field(default_factory=dict)
    violations: dict[str, list] = field(default_factory=dict)
    """For each thing that must not happen, the tasks or workers that it happened to."""

    @property
    def failures(self):
        return {name: cases for name, cases in self.violations.items() if cases}

    def __str__(self):
        lines = [f"{count:>9,}  {name}" for name, count in self.counts.items()] + [""]
        for name, cases in self.violations.items():
            lines.append(f"{len(cases):>9,}  {name}" + (f": {cases[:5]}" if cases else ""))
        return "\n".join([*lines, "", "FAILED" if self.failures else "passed"])


def audit(tasks, rows, world, frozen_in_post):
    """`rows` are (agent, task, text). `frozen_in_post`: tasks whose post no fence could cover."""
    commits = Counter((agent, n) for agent, n, _ in rows)
    texts = Counter(n for n, _ in {(n, text) for _, n, text in rows})
    asked, posted, mailed = (
        Counter(map(int, world.entries(name))) for name in ("asked", "posted", "mailed")
    )
    every = range(tasks)
    apart = {n for n in frozen_in_post if posted[n] == 2}
    counts = {
        "rows committed": len(rows),
        "steps run again, cut short or changed by a deploy": asked.total() - len(asked),
        "checked effects under way in a frozen process": len(frozen_in_post),
        "of those, done twice (fencing cannot cover this)": len(apart),
    }
    violations = {
        "rows lost": [(a.__name__, n) for a in AGENTS for n in every if not commits[a.__name__, n]],
        "rows committed twice": [row for row, count in commits.items() if count > 1],
        "tasks whose rows come from different attempts": [n for n in texts if texts[n] > 1],
        "checked effects lost": [n for n in every if not posted[n]],
        "checked effects done twice": [n for n in every if posted[n] > 1 and n not in apart],
        "unchecked effects lost": [n for n in every if not mailed[n]],
        "unchecked effects done twice": [n for n in every if mailed[n] > 1],
    }
    return Report(counts, violations)


def unfinished_sessions(site, published):
    """The sessions that are neither finished nor in an incident, whether or not any row shows them.

    One is finished when the mailer has committed, and none of its messages waits.
    """

    def sessions(rows):
        return {session for (session,) in site.query(f"SELECT session FROM {rows}")}

    open_incidents = "SELECT id FROM fiamme.incidents WHERE closed IS NULL"
    in_open_incident = f"coalesce(incident, '') IN ({open_incidents})"
    done = sessions("fiamme.inbox WHERE agent = 'mailer' AND outcome = 'done'")
    held = sessions(f"fiamme.work WHERE {in_open_incident}")
    waiting = sessions(f"fiamme.work WHERE NOT {in_open_incident}")
    waiting |= sessions("fiamme.outbox WHERE session IS NOT NULL")
    return sorted((published - done - held) | waiting)
