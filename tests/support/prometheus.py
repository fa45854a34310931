"""A real Prometheus and its promtool, which must be on PATH."""

import json
import shutil
import subprocess
from contextlib import contextmanager
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest

from .ports import free_port

direct = build_opener(ProxyHandler({}))


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


@contextmanager
def scraping(folder, ports, rules):
    """Yields a function that GETs a path of the API, and gives None until the server answers."""
    job = {"job_name": "fiamme", "static_configs": [{"targets": [f"127.0.0.1:{p}" for p in ports]}]}
    often = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config, address = folder / "prometheus.yml", f"127.0.0.1:{free_port()}"
    config.write_text(
        json.dumps({"global": often, "scrape_configs": [job], "rule_files": [str(rules)]})
    )

    def ask(path, **query):
        try:
            with direct.open(f"http://{address}/api/v1/{path}?{urlencode(query)}") as response:
                return json.load(response)["data"]
        except OSError:
            return None

    command = [
        program("prometheus"),
        f"--config.file={config}",
        f"--storage.tsdb.path={folder / 'series'}",
        f"--web.listen-address={address}",
    ]
    with subprocess.Popen(command) as server:
        try:
            yield ask
        finally:
            server.kill()
