"""Test agents on a real, throw-away broker and ledger. See docs/testing.md."""

from .comparison import crash_test
from .harness import Harness, Unsettled
from .report import CrashReport
from .watching import watch

__all__ = ["CrashReport", "Harness", "Unsettled", "crash_test", "watch"]
