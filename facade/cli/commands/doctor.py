"""`fiamme doctor`."""

import asyncio

import typer

from fiamme.bus.config import load_project
from fiamme.bus.operations.doctor import examine
from fiamme.bus.operations.findings import Level, from_sentence
from fiamme.cli.options import ConfigOption, JsonOption, LedgerOption, UrlOption
from fiamme.cli.render.terminal import Line, Style, print_json, say, table
from fiamme.protocols.errors import SettingsError

_STYLES: dict[Level, Style] = {"ok": "green", "warning": "yellow", "problem": "red"}


def command(
    url: UrlOption = None,
    ledger: LedgerOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check the broker, the streams, the ledger and the clocks. Exits 1 if there is a problem."""
    try:
        findings = asyncio.run(examine(load_project(url, ledger, config)))
    except SettingsError as error:
        findings = [from_sentence("settings", "problem", error)]
    levels = [finding.level for finding in findings]
    if as_json:
        print_json({"ok": "problem" not in levels, "findings": findings})
    else:
        rows: list[list[Line | str]] = []
        for finding in findings:
            rows.append([Line(finding.level, _STYLES[finding.level]), finding.check, finding.text])
            if finding.cure:
                rows += [["", "", line] for line in f"→ {finding.cure}".splitlines()]
        counts = f"{levels.count('problem')} problem(s), {levels.count('warning')} warning(s)"
        say(*table((), rows), "", counts)
    if "problem" in levels:
        raise typer.Exit(1)
