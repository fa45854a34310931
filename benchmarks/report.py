"""Results as Markdown."""

import os
import platform
import re
import sqlite3
import subprocess
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from statistics import median

from fiamme.bus.local.binary import find_server, server_version
from tests.support.postgres import find_postgres

from .measures import Row
from .rig import Figures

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
        *postgres_version(),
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


def postgres_version() -> list[str]:
    if not (folder := find_postgres()):
        return []
    said = subprocess.check_output([folder / "postgres", "--version"], text=True)
    return [f"PostgreSQL {said.split()[2]}"]


def medians(runs: list[Figures]) -> Figures:
    return {name: median(run[name] for run in runs) for name in runs[0]}


def measures_table(rows: Iterable[Row], runs: Runs) -> Iterator[str]:
    yield "| Measure | Result |"
    yield "|---|---|"
    for row in rows:
        if all(runs.get(trial) for trial in row.trials):
            result = row.describe(*(medians(runs[trial]) for trial in row.trials))
        else:
            result = "Not measured"
        yield f"| {row.title} | {result} |"


def progress(trial: str, figures: Figures, seconds: float) -> str:
    shown = (f"{name} {round(value, 2):,}" for name, value in figures.items() if name != "began")
    return f"{trial} ({seconds:.0f} s): {', '.join(shown)}"
