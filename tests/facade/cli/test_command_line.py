"""What every command has in common: help, errors and safe output."""

import io
import os
import subprocess
import sys
from importlib.metadata import version

import pytest

import fiamme
from fiamme import FiammeError
from fiamme.cli import main
from fiamme.cli.render.terminal import Line, say
from tests.support import free_port

from .conftest import COMMAND


def invoke(capsys, *arguments):
    """Run in this process, for results that need no broker or ledger."""
    with pytest.raises(SystemExit) as exit:
        main.main(arguments)
    return exit.value.code, *capsys.readouterr()


@pytest.fixture(autouse=True)
def leave_this_process_alone(monkeypatch, tmp_path):
    monkeypatch.setattr("fiamme.cli.render.logs.log_to_stderr", lambda: None)
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setenv("HOME", str(tmp_path))


def test_help_lists_every_command_and_imports_none_of_them():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fiamme", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert all(f"  {name} " in done.stdout for name in main.COMMANDS)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "fiamme.cli.main" in imported
    assert not imported & {"typer", "nats", "asyncio", "opentelemetry", "msgspec"}


@pytest.mark.parametrize("name", main.COMMANDS)
def test_each_command_has_help(capsys, name):
    status, out, _ = invoke(capsys, name, "--help")
    assert status == 0
    assert f"fiamme {name}" in out


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["stauts"], 2, "did you mean `fiamme status`?"),
        (["--json", "status"], 2, "options go after the command"),
        (["trace"], 2, "SESSION"),
        (["status", "--jsno"], 2, "--jsno"),
        (["run", "app.py", "--max-messages", "0"], 2, "--max-messages"),
        (["signal", "score", "7", "-5"], 2, "put `--` before it"),
        (["trace", "xyz"], 1, "is not an id"),
        (["trace", "abc"], 1, "no session or incident starts with abc"),
        (["incidents", "abc"], 1, "no incident starts with abc"),
        (["resume", "abc"], 1, "nothing has run here"),
        (["cancel", "abc"], 1, "nothing has run here"),
        (["resume", "abc", "--happened", "--not-happened"], 1, "not both"),
        (["publish", "a b", "{}"], 1, "space"),
        (["publish", "a.*", "{}"], 1, "wildcard"),
        (["publish", "a..b", "{}"], 1, "empty"),
        (["publish", "a", '{"n": NaN}'], 1, "NaN"),
        (["publish", "a", "hello"], 1, "--text"),
        (["publish", "a", "{}", "--period", "month"], 1, '"hour", "day" or "week"'),
        (["publish", "a", "{}", "--key", ""], 1, "key must be text"),
        (["publish", "a", "{}", "--key", "k", "--no-dedup"], 1, "--no-dedup contradicts"),
        (["publish", "a", "{}", "--wait", "--timeout", "soon"], 1, "--timeout"),
        (["publish", "a", "--file", "absent.jsonl"], 1, "cannot read absent.jsonl"),
        (["publish", "a", "--key-field", "id"], 1, "goes with --file"),
        (["outputs", "--date", "25/12"], 1, "is not a day"),
        (["outputs", "--since", "lunch"], 1, "is not a time"),
        (["subjects", "--apply"], 1, "no fiamme.toml to apply"),
        (["status", "--ledger", "no/such/ledger.db"], 1, "there is no ledger at"),
        (["ui"], 1, "no ledger here yet"),
        (["broker"], 1, "fiamme broker --keep"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_state(capsys, arguments, status, words):
    code, out, err = invoke(capsys, *arguments)
    [line] = err.splitlines()
    assert (code, out) == (status, "")
    assert words in line
    assert os.listdir() == []


@pytest.mark.parametrize("name", ["status", "incidents", "outputs", "subjects"])
def test_reports_create_nothing_where_there_is_nothing(capsys, name):
    status, out, _ = invoke(capsys, name)
    assert (status, bool(out), os.listdir()) == (0, True, [])


def test_a_named_ledger_that_is_not_there_is_pointed_out_and_is_not_made(cli, ledger):
    failing = {"ui", "trace abc", "cancel abc", "status --check"}
    for command in (*sorted(failing), "incidents", "outputs", "status"):
        done = cli(*command.split(), "--ledger", ledger, status=int(command in failing))
        assert done.stderr.count("there is no ledger at") == 1 and os.listdir() == []
    assert cli.json("status", "--ledger", ledger)["ledger"] is None


def test_the_version_is_that_of_the_package(capsys):
    assert fiamme.__version__ == version("fiamme")
    assert invoke(capsys, "--version")[1] == f"fiamme {fiamme.__version__}\n"
    assert all(getattr(fiamme, name).__name__ == name for name in fiamme.__all__)


def test_a_file_that_is_no_ledger_is_refused_untouched(capsys, tmp_path):
    (file := tmp_path / "notes.txt").write_text("not a database\n" * 100)
    status, _, err = invoke(capsys, "incidents", "--ledger", str(file))
    assert (status, len(err.splitlines())) == (1, 1)
    assert file.read_text() == "not a database\n" * 100


def test_a_monitor_that_looks_in_the_wrong_folder_fails(capsys):
    assert invoke(capsys, "status", "--check")[0] == 1


def test_a_misspelt_setting_gets_a_suggestion(capsys, tmp_path):
    (tmp_path / "fiamme.toml").write_text('[defaults]\ndedup_widow = "1m"\n')
    status, _, err = invoke(capsys, "status")
    assert status == 1
    assert "dedup_window" in err


def test_scan_takes_its_limits_from_the_settings_and_then_its_options(capsys, tmp_path):
    turns = ",".join(f'{{"from": "{"ab"[n % 2]}", "text": "page {n}"}}' for n in range(9))
    (tmp_path / "log.jsonl").write_text(f'{{"id": "c", "messages": [{turns}]}}\n')
    (tmp_path / "fiamme.toml").write_text("[loops]\nmax_hops = 5\npatience = 0\n")
    assert '"stopped_at": 5' in invoke(capsys, "scan", "log.jsonl", "--json")[1]
    assert '"stopped_at": 3' in invoke(capsys, "scan", "log.jsonl", "--json", "--max-hops", "3")[1]


def test_an_error_inside_a_group_is_one_line_and_a_bug_is_not_hidden(capsys):
    group = ExceptionGroup("outer", [ExceptionGroup("inner", [FiammeError("it broke")])])
    assert main.exit_status(group) == 1
    assert capsys.readouterr().err == "error: it broke\n"
    assert main.exit_status(BaseExceptionGroup("", [KeyboardInterrupt()])) == 130
    with pytest.raises(KeyError):
        main.exit_status(KeyError("a bug"))


def test_text_stays_text_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    say(Line("ok", "green") + " [red]\x1b[2J\r\n\u202e")
    assert terminal.getvalue() == "\x1b[32mok\x1b[0m [red]\\x1b[2J\\r\\n\\u202e\n"


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "--help"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_an_unreachable_broker_is_named_without_its_password(cli):
    line = cli.refusal("publish", "a", "{}", "--url", f"nats://me:hush@127.0.0.1:{free_port()}")
    assert "127.0.0.1" in line
    assert "hush" not in line
