"""The shipped alert rules, checked by Prometheus's own tool."""

import subprocess
from pathlib import Path

import pytest

from tests.support.prometheus import program

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("verb", "file"), [("check", "../../deploy/alerts.yml"), ("test", "alerts_test.yml")]
)
def test_promtool_accepts_them(verb, file):
    subprocess.run([program("promtool"), verb, "rules", file], cwd=HERE, check=True)
