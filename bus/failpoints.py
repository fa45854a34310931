"""The moments at which a crash test can stop a worker."""

from enum import StrEnum


class Failpoint(StrEnum):
    """Each is reached just after what it names, unless it says "before"."""

    CLAIM = "claim"
    ACK = "ack"
    STEP_RAN = "step ran"
    STEP_STORED = "step"
    EFFECT_CHECKED = "checked"
    BEFORE_EFFECT = "before effect"
    EFFECT_RAN = "after effect"
    EFFECT_STORED = "effect"
    WAIT_OPENED = "wait opened"
    WAIT_ENDED = "wait ended"
    HANDLER = "handler"
    COMMIT = "commit"
    PUBLISH = "publish"
    FORGET = "forget"
