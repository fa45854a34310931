"""The first release and today's code, each ready to run in real processes. No pytest is needed."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ARCHIVE = Path(__file__).with_name("fiamme-0.1.0.tar.xz")
PROGRAMS = Path(__file__).with_name("programs")
METADATA = "Metadata-Version: 2.1\nName: fiamme\nVersion: 0.1.0\n"


@dataclass(frozen=True)
class Version:
    """`path` is the folder that holds its `fiamme` package, or None for the installed one."""

    name: str
    path: Path | None = None

    def environment(self, **extra):
        """The variables under which a Python process imports this version."""
        env = {
            name: value
            for name, value in os.environ.items()
            if name == "FIAMME_NATS_SERVER" or not name.startswith(("FIAMME_", "OTEL_"))
        }
        if self.path:
            paths = [str(self.path), env.get("PYTHONPATH")]
            env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        return {**env, "FIAMME_FETCH_BROKER": "0", **extra}

    @contextmanager
    def started(self, *arguments, cwd, env=None, **options):
        """A running `python ARGUMENTS`, which is killed on exit. Options go to `Popen`."""
        with subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=cwd,
            env=self.environment(**env or {}),
            text=True,
            **options,
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    def python(self, *arguments, cwd, env=None, input=""):
        """Run `python ARGUMENTS`, which must succeed, and return what it printed."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with self.started(*arguments, cwd=cwd, env=env, **pipes) as process:
            stdout, stderr = process.communicate(input, timeout=100)
        assert process.returncode == 0, f"{self.name} failed at {arguments}:\n{stderr}"
        return stdout

    def fiamme(self, *arguments, cwd, env=None):
        """Run `fiamme ARGUMENTS`, which must succeed, and return what it printed."""
        return self.python("-m", "fiamme", *arguments, cwd=cwd, env=env)

    def commands(self, lines, *, cwd):
        """Run many `fiamme` command lines. Gives `status`, `stdout` and `stderr` for each."""
        return json.loads(self.python(PROGRAMS / "commands.py", cwd=cwd, input=json.dumps(lines)))

    def edited(self, folder, edits):
        """A copy in `folder` with each `(file, old, new)` applied, to show that a test can fail."""
        shutil.copytree(self.path, folder)
        for name, old, new in edits:
            file = folder / "fiamme" / name
            assert old in file.read_text(), f"{name} does not hold {old!r}"
            file.write_text(file.read_text().replace(old, new))
        return Version(f"edited {self.name}", folder)


TODAY = Version("today")


def unpack_release(folder):
    """Lay the archive out in `folder` as an installation would."""
    folder = Path(folder).absolute()
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:
            if member.isfile():
                target = folder / "fiamme" / member.name.removeprefix("facade/")
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(archive.extractfile(member).read())
    (folder / "fiamme-0.1.0.dist-info").mkdir()
    (folder / "fiamme-0.1.0.dist-info" / "METADATA").write_text(METADATA)
    return Version("release", folder)
