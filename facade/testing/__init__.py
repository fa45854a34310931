"""Test agents on a real, throw-away broker and ledger. See docs/testing.md."""

from .comparison import crash_test
from .deploys import deploy_test
from .harness import Harness, Unsettled
from .report import CrashReport, DeployReport
from .watching import watch

__all__ = [
    "CrashReport",
    "DeployReport",
    "Harness",
    "Unsettled",
    "crash_test",
    "deploy_test",
    "watch",
]
