"""Results as Markdown."""

import os
import platform
import re
import sqlite3
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from statistics import median

from fiamme.bus.local.binary import find_server, server_version

from .measures import Row
from .trials import Figures

Runs = dict[str, list[Figures]]
"""Each trial's runs. One that failed is absent."""


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    software = [
        f"Python {platform.python_version()}",
        f"nats-server {'.'.join(map(str, server_version(find_server())))}",
        f"SQLite {sqlite3.sqlite_version}",
        *(
            f"{name} {found.version}"
            for name in ("nats-py", "FastStream", "DBOS")
            if (found := next(iter(metadata.distributions(name=name)), None))
        ),
    ]
    return (
        f"{os.cpu_count()} cores ({models[0] if models else platform.machine()}), "
        f"{memory:.0f} GiB, {platform.system()}, load {os.getloadavg()[0]:.1f} at the start. "
        f"{', '.join(software)}."
    )


def medians(runs: list[Figures]) -> Figures:
    figures = {name: median(run[name] for run in runs) for name in runs[0]}
    if "spans_lost" in figures:  # a loss in any run must show
        figures["spans_lost"] = max(run["spans_lost"] for run in runs)
    return figures


def measures_table(rows: Iterable[Row], runs: Runs) -> Iterator[str]:
    yield "| Measure | Compared with | Median |"
    yield "|---|---|---|"
    for row in rows:
        if all(trial in runs for trial in row.trials):
            result = row.describe(*(medians(runs[trial]) for trial in row.trials))
        else:
            result = "not measured: a trial failed"
        yield f"| {row.title} | {row.peer} | {result} |"


def trials_table(runs: Runs) -> Iterator[str]:
    yield "| Trial | Messages | Runs | Messages/s | Range | CPU µs a message | Peak MB |"
    yield "|---|--:|--:|--:|--:|--:|--:|"
    for trial, figures in runs.items():
        if "rate" in (middle := medians(figures)):
            rates = [run["rate"] for run in figures]
            yield (
                f"| {trial} | {middle['messages']:,.0f} | {len(rates)} | {middle['rate']:,.0f} "
                f"| {min(rates):,.0f} to {max(rates):,.0f} "
                f"| {middle['cpu_us']:,.0f} | {middle['peak_mb']:.0f} |"
            )


def progress(trial: str, figures: Figures) -> str:
    shown = (f"{name} {round(value, 2):,}" for name, value in figures.items() if name != "began")
    return f"{trial}: {', '.join(shown)}"
