import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

from tests.support import free_port, wait_until

pytestmark = pytest.mark.once_only

FIAMME = [sys.executable, "-m", "fiamme"]


@pytest.fixture
def demo(nats_binary, tmp_path):
    """Starts it among settings that would break it, with its temporary files in `scratch`."""
    Path("scratch").mkdir()
    Path("fiamme.toml").write_text("not even = = TOML")
    env = os.environ | {
        "TMPDIR": str(tmp_path / "scratch"),
        "FIAMME_URL": f"nats://127.0.0.1:{free_port()}",
        "FIAMME_LEDGER": str(tmp_path / "mine.db"),
        "BROWSER": "true",
    }
    started = []

    def start(*options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        started.append(subprocess.Popen([*FIAMME, "demo", *options], env=env, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.terminate()


def read_until(process, text):
    said = ""
    for line in process.stdout:
        said += line
        if text in line:
            return said
    pytest.fail(f"it ended before saying {text!r}:\n{said}")


def processes_in(folder):
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        try:
            found += [link.parent.name] * os.readlink(link).startswith(str(folder))
        except OSError:
            continue
    return found


def test_it_keeps_its_promises_shows_them_and_leaves_nothing(demo, tmp_path):
    process = demo("--ui")
    said = read_until(process, "The dashboard is at")
    assert httpx.get(said.split()[-1], follow_redirects=True, trust_env=False).status_code == 200
    process.send_signal(signal.SIGINT)
    assert process.wait() == 0
    assert len(re.findall("kill -9", said)) == len(re.findall("(?m)^Session ", said)) == 3
    assert re.search(r"refunds paid +1\n", said)
    assert re.search(r"triggers +5\n.*stopped +4\n", said)
    assert re.search(r"articles published +1\n.*on the blog +1\n", said)
    assert "alice → bob → alice" in said
    assert sorted(map(str, Path().rglob("*"))) == ["fiamme.toml", "scratch"]
    wait_until(lambda: not processes_in(tmp_path / "scratch"))


def test_a_second_article_fails_it_and_kept_data_can_be_explored(demo):
    process = demo("--keep-in", "kept")
    read_until(process, "triggered")
    with Path("kept/blog.txt").open("a") as blog:
        print("A stray article", file=blog)
    assert "not as promised: and on the blog" in process.stdout.read()
    assert process.wait() == 1
    outputs = subprocess.check_output([*FIAMME, "outputs", "--json"], cwd="kept")
    assert sorted(output["agent"] for output in json.loads(outputs)) == ["clerk", "publisher"]
    assert "is not empty" in demo("--keep-in", "kept").stdout.read()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_stopping_it_leaves_no_process(demo, tmp_path, how):
    process = demo()
    read_until(process, "triggered")
    assert processes_in(tmp_path / "scratch")
    process.send_signal(how)
    if how == signal.SIGINT:
        time.sleep(0.01)  # an impatient second Ctrl-C, while it clears up
        process.send_signal(how)
        assert (process.stdout.read(), os.listdir("scratch")) == ("", [])
        assert process.wait() != 0
    wait_until(lambda: not processes_in(tmp_path / "scratch"))
