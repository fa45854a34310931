import os
import sqlite3
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from enum import Enum
from functools import partial

import pydantic

from fiamme.protocols.codec.arguments import digest_arguments

Colour = Enum("Colour", "RED GREEN")


@dataclass
class Client:
    session_id: str
    socket: object


class Prompt(pydantic.BaseModel):
    text: str
    pages: Iterable[int] | None = None


def digest(*args):
    return digest_arguments(print, args)


def test_different_arguments_differ():
    values = ["1", 1, True, None, b"1", [1], [[1]], {"1": 1}, {1: 1}, {1, "a"}, "é", "\ud800"]
    values += [2**100, *Colour, date(2026, 1, 1), Prompt(text="a"), Prompt(text="b")]
    assert len({digest(), *map(digest, values)}) == len(values) + 1
    assert digest(1, 2) != digest(2, 1)


def test_bound_arguments_count():
    assert digest_arguments(partial(print, 1), [2]) == digest(1, 2)
    ask = partial(print, model="a", prompt="b")
    assert digest_arguments(ask, []) == digest_arguments(partial(print, prompt="b", model="a"), [])
    assert digest_arguments(ask, []) != digest_arguments(partial(ask, prompt="c"), [])


def test_values_with_no_stable_encoding_are_left_out():
    connection = sqlite3.connect(":memory:")
    assert digest(connection, "a", lambda: 1, Client(os.urandom(8).hex(), object())) == digest("a")
    assert digest({"db": connection, "q": "a"}) == digest({"q": "a"}) != digest({"q": "b"})
    connection.close()


def test_iterators_are_not_consumed():
    pages, prompt = iter([1, 2]), Prompt(text="a", pages=iter([3]))
    digest(pages, [pages], prompt)
    assert (list(pages), list(prompt.pages)) == ([1, 2], [3])


def test_cycles_and_deep_or_shared_values_are_digested():
    cycle, deep, shared = [1], [], []
    cycle.append(cycle)
    for _ in range(5000):
        deep, shared = [deep], [shared, shared]
    assert digest(cycle, deep, shared, "a") != digest(cycle, deep, shared, "b")


def test_every_process_agrees():
    code = (
        "from fiamme.protocols.codec.arguments import digest_arguments as d;"
        "print(d(print, [object(), {frozenset('abc'), frozenset('xyz'), 'q', 1}]))"
    )
    environments = [os.environ | {"PYTHONHASHSEED": seed} for seed in "12"]
    found = {subprocess.check_output([sys.executable, "-c", code], env=e) for e in environments}
    assert len(found) == 1
