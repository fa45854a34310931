import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import wait_until

FIAMME = [sys.executable, "-m", "fiamme"]
ONCE = [*FIAMME, "once", "--key", "job"]
ACT = ["--", "sh", "-c", 'echo x >> "$HOME/acts"']
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FIAMME_NATS_SERVER", str(tmp_path / "no broker may be needed"))


@pytest.fixture
def start():
    started = []

    def start(*arguments):
        process = subprocess.Popen([*ONCE, *arguments], **PIPES, text=True, process_group=0)
        started.append(process)
        return process

    yield start
    for process in started:
        with contextlib.suppress(ProcessLookupError), process:
            os.killpg(process.pid, signal.SIGKILL)


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def acts():
    return len(Path("acts").read_text().split()) if Path("acts").exists() else 0


def settle(said, answer):
    """As printed, in a bare shell, from a folder that has other settings."""
    Path("other").mkdir(exist_ok=True)
    Path("other/fiamme.toml").write_text('namespace = "other"')
    [line] = [line for line in said.splitlines() if line.endswith(f" --{answer}")]
    names = ("PATH", "HOME", "FIAMME_NATS_SERVER", "FIAMME_LEDGER")
    bare = {name: os.environ[name] for name in names if name in os.environ}
    settled = run("sh", "-c", line, cwd="other", env=bare)
    assert settled.returncode == 0, settled.stderr


def test_of_twenty_started_together_one_runs(start):
    crowd = [start(*ACT) for _ in range(20)]
    said = [process.communicate()[1] for process in crowd]
    assert ([process.returncode for process in crowd], acts()) == ([0] * 20, 1), said
    assert sum("already done" in text or "already running" in text for text in said) == 19


def test_cron_and_a_shell_agree(tmp_path):
    Path("work/.fiamme").mkdir(parents=True)
    shell = os.environ | {"XDG_STATE_HOME": str(tmp_path / "xdg"), "TZ": "Pacific/Kiritimati"}
    assert run(*ONCE, "--period", "week", *ACT, cwd="work", env=shell).returncode == 0
    cron = run(*ONCE, "--period", "week", "-q", *ACT, env={"HOME": str(tmp_path)})
    assert (cron.returncode, cron.stdout + cron.stderr, acts()) == (0, "", 1)
    [output] = json.loads(run(*FIAMME, "outputs", "--json").stdout)
    assert output["name"] == "job"
    assert not Path(".fiamme").exists()


@pytest.mark.parametrize(("answer", "expected"), [("happened", 0), ("not-happened", 1)])
def test_a_failure_passes_through_and_is_in_doubt(answer, expected):
    failed = run(*ONCE, "sh", "-c", "cat; echo oops >&2; exit 3", input="typed")
    assert (failed.returncode, failed.stdout, failed.stderr[:5]) == (3, "typed", "oops\n")
    refused = run(*ONCE, *ACT)
    assert (refused.returncode, acts()) == (75, 0)
    settle(refused.stderr, answer)
    assert (run(*ONCE, *ACT).returncode, acts()) == (0, expected)


def test_settling_follows_the_settings_and_prints_no_password(postgres, monkeypatch):
    Path("it's mine.toml").write_text('namespace = "mine"')
    url = postgres.new_database()
    monkeypatch.setenv("FIAMME_LEDGER", f"{url}{'&' if '?' in url else '?'}sslpassword=hunter2")
    said = run(*ONCE, "--config", "it's mine.toml", "false").stderr
    assert "hunter2" not in said
    settle(said, "not-happened")
    assert (run(*ONCE, "--config", "it's mine.toml", *ACT).returncode, acts()) == (0, 1)


def test_a_command_that_cannot_start_has_not_acted():
    Path("plain").write_text("")
    assert [run(*ONCE, name).returncode for name in ("./missing", "./plain")] == [127, 126]
    assert (run(*ONCE, *ACT).returncode, acts()) == (0, 1)


def test_a_signal_reaches_the_command_and_its_death_is_ours(start):
    process = start("sh", "-c", "echo up; exec sleep 60")
    assert process.stdout.readline() == "up\n"
    process.terminate()
    assert process.wait() == -signal.SIGTERM
    assert "killed by signal 15" in process.stderr.read()
    assert (run(*ONCE, "--retry-failed", *ACT).returncode, acts()) == (0, 1)


COUNT_INTERRUPTS = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("up", flush=True)
signal.sigwait([signal.SIGINT])
raise SystemExit(9 if signal.sigtimedwait([signal.SIGINT], 0.3) else 0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs sigtimedwait")
def test_ctrl_c_reaches_the_command_once():
    keyboard, terminal = pty.openpty()
    login = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-c", login, *ONCE, sys.executable, "-c", COUNT_INTERRUPTS]
    with subprocess.Popen(command, stdin=terminal) as process:
        assert os.read(keyboard, 2) == b"up"
        os.write(keyboard, b"\x03")
        assert process.wait() == 0
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a death shows only by the lease")
def test_a_command_that_outlives_its_wrapper_is_in_doubt_and_never_doubled(start):
    wrapper = start("sh", "-c", "echo $$; read line")
    command = int(wrapper.stdout.readline())
    assert "already running" in run(*ONCE, *ACT).stderr
    wrapper.kill()  # and not yet reaped
    refused = run(*ONCE, "--retry-failed", *ACT)
    assert (refused.returncode, acts()) == (75, 0)
    assert f"lives on as process {command}" in refused.stderr
    [incident] = json.loads(run(*FIAMME, "incidents", "--json").stdout)
    assert incident["kind"] == "in_doubt"
    wrapper.stdin.close()
    wait_until(lambda: run(*ONCE, "--retry-failed", *ACT).returncode == 0)
    assert acts() == 1
