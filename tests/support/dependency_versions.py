"""Try the wheel on the lowest versions that pyproject.toml allows, and on another Python.

`./dev versions [PYTHON]` runs this. PYTHON, by default this one, gets the newest versions.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
TRIAL = Path(__file__).with_name("installed_trial.py")
SOURCES = ("facade", "agents", "bus", "protocols", "pyproject.toml", "README.md")


def run(*command, cwd):
    """Gives what it printed if it failed, and otherwise nothing."""
    env = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    return f"{' '.join(map(str, command))}\n{done.stdout}{done.stderr}" if done.returncode else ""


def try_versions(folder, wheel, python, resolution, left_out):
    """The requirements are named one by one, because only those count as direct."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = {k: v for k, v in project["optional-dependencies"].items() if k not in left_out}
    wanted = [*project["dependencies"], *(each for extra in extras.values() for each in extra)]
    install = "uv", "pip", "install", "-q", "-p", "venv", "--link-mode=symlink"
    folder.mkdir()
    return (
        run("uv", "venv", "-q", "-p", python, "venv", cwd=folder)
        or run(*install, f"--resolution={resolution}", wheel, *wanted, cwd=folder)
        or run(folder / "venv/bin/python", "-P", TRIAL, *extras, cwd=folder)
    )


def main(newest=sys.executable):
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as pool:
        folder = Path(name)
        source = folder / "source"  # a build in the checkout would disturb the editable install
        source.mkdir()
        for part in SOURCES:
            (shutil.copytree if (ROOT / part).is_dir() else shutil.copy)(ROOT / part, source / part)
        if failure := run("uv", "build", "-q", "--wheel", "-o", folder, cwd=source):
            sys.exit(failure)
        [wheel] = folder.glob("*.whl")
        # onnxruntime has no wheel for a new Python for months.
        plans = {"lowest-direct": (sys.executable, ()), "highest": (newest, ("drift",))}
        trials = [
            pool.submit(try_versions, folder / resolution, wheel, python, resolution, left_out)
            for resolution, (python, left_out) in plans.items()
        ]
        if failures := "\n".join(filter(None, (trial.result() for trial in trials))):
            sys.exit(failures)
    version = subprocess.check_output([newest, "--version"], text=True).strip()
    print(f"The lowest versions work, and so does {version} ({time.monotonic() - began:.0f} s)")


if __name__ == "__main__":
    main(*sys.argv[1:])
