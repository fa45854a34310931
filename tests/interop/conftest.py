import hashlib
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from fiamme import Bus

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch):
    """Loads an example afresh, by its path under examples/."""

    def load(path):
        spec = importlib.util.spec_from_file_location(Path(path).stem, EXAMPLES / path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, spec.name, module)
        spec.loader.exec_module(module)
        return module

    return load


@pytest.fixture
def open_bus(nats, namespace, tmp_path):
    def make(**settings):
        config = {"namespace": namespace, "worker": {"first_retry": "10ms"}, **settings}
        return Bus(nats.url, ledger=tmp_path / "ledger.db", config=config)

    return make


@pytest.fixture(scope="session")
def node_folder(tmp_path_factory):
    """A copy of the Node example, with its packages, which are installed once for all runs."""
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("node and npm are not installed")
    manifest = (EXAMPLES / "node/package.json").read_bytes()
    # Beside pytest's numbered folders, which is private to this user and outlives them.
    home = next(
        (
            parent
            for parent in tmp_path_factory.getbasetemp().parents
            if "pytest-of-" in parent.name
        ),
        tmp_path_factory.getbasetemp(),
    )
    cache = home / f"fiamme-node-{hashlib.sha256(manifest).hexdigest()[:12]}"
    if not cache.exists():
        with tempfile.TemporaryDirectory(dir=home) as scratch:
            fresh = Path(scratch, "node")
            fresh.mkdir()
            (fresh / "package.json").write_bytes(manifest)
            options = ["--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts"]
            subprocess.run(["npm", "install", *options], cwd=fresh, check=True)
            try:
                fresh.rename(cache)
            except OSError:  # another test process got there first
                assert cache.exists()
    folder = tmp_path_factory.mktemp("node")
    skipped = shutil.ignore_patterns("node_modules")
    shutil.copytree(EXAMPLES / "node", folder, dirs_exist_ok=True, ignore=skipped)
    (folder / "node_modules").symlink_to(cache / "node_modules")
    return folder
