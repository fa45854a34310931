"""Sending a signal, and reading which signal answers a question."""

import os
import time

from fiamme.protocols.errors import FiammeError
from fiamme.protocols.wire.outgoing import Receipt
from fiamme.protocols.wire.signals import SUBJECT, Question, Signal, first_signal, signal_message

from .broker import Broker


def subject_of(broker: Broker, question: str) -> str:
    return f"{broker.names.internal}{SUBJECT}.{question}"


async def read_answer(broker: Broker, question: str, since: float) -> Signal | None:
    messages = broker.jetstream.walk(broker.names.control_stream, subject_of(broker, question))
    return first_signal([(m.time, m.headers, m.body) async for m in messages], since)


async def send_signal(broker: Broker, question: Question, payload: object) -> Receipt:
    """The receipt's id is that of the signal that answers the question."""
    id, since = os.urandom(16).hex(), time.time() - broker.streams.rules.default.retention
    message = signal_message(question, payload, id, broker.connection.max_payload)
    first = await read_answer(broker, question.id, since)
    if first is None:
        [result] = await broker.publisher.send([message])
        if isinstance(result, FiammeError):
            raise result
        first = await read_answer(broker, question.id, since)  # another may have come first
    winner = first.id if first else id
    return Receipt(winner, question.id, duplicate=winner != id)
