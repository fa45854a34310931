"""The commands, run in a thread of this process."""

import asyncio
import json

import typer
from typer.testing import CliRunner

from fiamme.cli.commands import doctor as doctor_module
from fiamme.cli.commands import ledger as ledger_module

_doctor = typer.Typer()
_doctor.command()(doctor_module.command)


async def _invoke(app, arguments):
    result = await asyncio.to_thread(CliRunner().invoke, app, arguments)
    if result.exception and not isinstance(result.exception, SystemExit):
        result.exception.add_note(result.output)
        raise result.exception
    return result


async def ledger_command(*arguments):
    return (await _invoke(ledger_module.app, arguments)).output


async def doctor_text(*arguments):
    return (await _invoke(_doctor, arguments)).output


async def doctor(*arguments):
    """The exit status, and what is not fine, as {check: "level: text; cure"}."""
    result = await _invoke(_doctor, ("--json", *arguments))
    report, found = json.loads(result.stdout), {}
    assert report["ok"] == (result.exit_code == 0)
    for f in report["findings"]:
        if f["level"] != "ok":
            assert f["cure"]
            found.setdefault(f["check"], []).append(f"{f['level']}: {f['text']}; {f['cure']}")
    return result.exit_code, {check: "\n".join(lines) for check, lines in found.items()}
