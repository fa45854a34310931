"""A reader's terminal: a page's commands, run in order in one folder."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tests.support import wait_until

from .fixtures import EXITS
from .output import ID, missing

COLLECTOR = "http://localhost:4318"
"""The one address that a sample may use. The test's own collector takes its place."""

NOT_RUN = {
    r"^docker\b": "needs a container engine",
    r"^(git clone|pip install|uv (pip|add)|npm (ci|install))\b": "installs from the network",
    r"^\./dev\b": "sets up a checkout; these are the commands that CI and the soaks run",
    r"\bbenchmarks\b": "takes minutes, or data that is not shipped",
    rf"\b(?!{COLLECTOR})[a-z]+://": "names a server that the test did not start",
    r"(?<!\S)([A-Z][A-Z_]+|<\w+>)(?!\S)": "has a placeholder",
}
RUNS_UNTIL_STOPPED = r"fiamme (ui\b|run (?!.*--(until-idle|max-))|broker .*--keep)"


@dataclass
class Command:
    line: str
    shown: list[str] = field(default_factory=list)

    @property
    def code(self):
        return re.sub(r"\s+# .*", "", self.line)

    @property
    def status(self):
        stated = re.search(r"# exits (\d+)", self.line)
        return int(stated[1]) if stated else EXITS.get(self.code, 0)

    @property
    def not_run(self):
        unquoted = re.sub(r"'[^':]*'|\"[^\":]*\"", "''", self.code)
        return next((why for sign, why in NOT_RUN.items() if re.search(sign, unquoted)), None)


def commands(block):
    lines = block.text.replace("\\\n", " ").splitlines()
    if block.language == "sh":
        return [Command(line) for line in lines if line.strip() and not line.startswith("#")]
    found = []
    for line in lines:
        if line.startswith("$ "):
            found.append(Command(line[2:]))
        else:
            assert found, f"{block}: a console block starts with `$ `"
            found[-1].shown.append(line)
    return found


class Job:
    def __init__(self, script, folder, log):
        # Apart, since a log record can land in the middle of a thread's print.
        self._files = log.with_suffix(".out"), log.with_suffix(".err")
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        with self._files[0].open("w") as out, self._files[1].open("w") as err:
            self.process = subprocess.Popen(
                ["bash", "-eo", "pipefail", "-c", script],
                cwd=folder,
                env=os.environ | {"PATH": path, "HOME": str(folder), "BROWSER": "true"},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    @property
    def printed(self):
        return "".join(file.read_text() for file in self._files)

    @property
    def is_running(self):
        return self.process.poll() is None

    def stop(self):
        assert self.is_running, f"it stopped by itself:\n{self.printed}"
        self.process.terminate()
        assert self.process.wait(60) in (0, -signal.SIGTERM), self.printed


class Shell:
    def __init__(self, folder, logs, collector):
        self._folder, self._logs, self._collector = folder, logs, collector
        self._exports, self._ids, self._started, self._background = [], {}, [], []

    def with_real_values(self, text):
        text = re.sub(ID, lambda shown: self._ids.get(shown[0][:12], shown[0]), text)
        return text.replace(COLLECTOR, self._collector.url)

    def run(self, command):
        code = self.with_real_values(command.code)
        if code.startswith("export "):
            self._exports.append(code)
        elif number := re.fullmatch(r"kill %(\d)", code):
            self._background[int(number[1]) - 1].stop()
        elif code.endswith(" &"):
            self._background.append(self._start_serving(code[:-2], command.shown))
        elif re.match(RUNS_UNTIL_STOPPED, code):
            self._start_serving(code, command.shown).stop()
        else:
            job = self._start(code)
            status = job.process.wait(60)
            assert status == command.status, f"`{code}` exited with {status}:\n{job.printed}"
            self._compare(code, command.shown, job.printed)
            if code.startswith("cat "):  # here, a line too many is the very fault
                assert job.printed.splitlines() == command.shown

    def close(self):
        for job in self._started:
            if job.is_running:
                os.killpg(job.process.pid, signal.SIGKILL)
                job.process.wait()

    def _start(self, code):
        script = "\n".join([*self._exports, code])
        self._started.append(Job(script, self._folder, self._logs / str(len(self._started))))
        return self._started[-1]

    def _start_serving(self, code, shown):
        job, shown = self._start(f"exec env {code}"), shown or ["... ready: ..."]
        with suppress(TimeoutError, AssertionError):  # the comparison says more
            wait_until(lambda: not (job.is_running and missing(shown, job.printed, {})))
        self._compare(code, shown, job.printed)
        return job

    def _compare(self, code, shown, printed):
        absent = "\n".join(missing(shown, printed, self._ids))
        assert not absent, f"`{code}` did not print:\n{absent}\nIt printed:\n{printed}"
