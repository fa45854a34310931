"""Measure Fiamme and its peers in turn, and print the results as Markdown.

Ledgers and the broker's store go in the temporary folder, so TMPDIR must be on a real disk.
Ctrl-C prints what has been measured so far.
"""

import argparse
import asyncio
import contextlib
import os
import shlex
import sys
import time
import traceback

from . import report
from .caps import Caps
from .measures import MEASURES
from .processes import Failed
from .rig import Rig
from .trials import TRIALS

KEPT = ("FIAMME_NATS_", "FIAMME_TEST_")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="./dev bench",
        description=__doc__,
        epilog=f"Measures: {', '.join(MEASURES)}. Their trials: {', '.join(TRIALS)}.",
    )
    parser.add_argument("--only", metavar="NAME,...", help="these measures, or single trials")
    parser.add_argument("--repeats", type=int, metavar="N", help="default 3; long trials run once")
    parser.add_argument("--quick", action="store_true", help="once, at a tenth of the sizes")
    parser.add_argument(
        "--py-spy",
        type=shlex.split,
        default=[],
        metavar="'ARGS'",
        help="profile Fiamme's relay, or the trial in --only, as in --py-spy='-o relay.svg --gil'",
    )
    options = parser.parse_args()
    default = ["fiamme"] if options.py_spy else list(MEASURES)
    options.only = options.only.split(",") if options.only else default
    if unknown := [name for name in options.only if name not in MEASURES | TRIALS]:
        parser.error(f"{unknown[0]} is neither a measure nor a trial; --help lists them")
    if options.repeats is None:
        options.repeats = 1 if options.quick or options.py_spy else 3
    if options.repeats < 1:
        parser.error("--repeats must be 1 or more")
    return options


async def run(rig: Rig, caps: Caps, runs: report.Runs, repeats: int) -> None:
    """Round by round, so that a slow spell of the machine falls on every contender."""
    for _ in range(repeats):
        for trial in [name for name, done in runs.items() if TRIALS[name].repeated or not done]:
            began = time.monotonic()
            try:
                figures = await caps.run(TRIALS[trial].run(rig))
            except Exception as error:
                why = error if isinstance(error, Failed) else traceback.format_exc()
                print(f"{trial}: FAILED: {why}", file=sys.stderr)
                del runs[trial]
            else:
                runs[trial].append(figures)
                print(report.progress(trial, figures, time.monotonic() - began), file=sys.stderr)


def main() -> int:
    options = parse_arguments()
    for name in list(os.environ):  # every contender runs with its defaults
        if name.startswith(("FIAMME_", "OTEL_", "DBOS")) and not name.startswith(KEPT):
            del os.environ[name]
    rows = [row for name in options.only for row in MEASURES.get(name, [])]
    wanted = {*options.only, *(trial for row in rows for trial in row.trials)}
    trials = [trial for trial in TRIALS if trial in wanted]
    runs: report.Runs = {trial: [] for trial in trials}
    heading, began = report.hardware(), time.monotonic()
    with Rig(quick=options.quick, py_spy=options.py_spy) as rig:
        caps = Caps(rig)
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(run(rig, caps, runs, options.repeats))
    heading += (
        f" The run took {(time.monotonic() - began) / 60:.1f} minutes, and at most"
        f" {caps.peak_memory / 1e9:.1f} GB of memory and {caps.peak_disk / 1e9:.1f} GB of disk."
    )
    if options.quick:
        heading += " **A quick run, at a tenth of the stated sizes.**"
    if rows:
        print("", heading, "", *report.measures_table(rows, runs), sep="\n")
    return 0 if all(runs.get(trial) for trial in trials) else 1


try:
    sys.exit(main())
except Failed as error:
    sys.exit(f"bench: {error}")
