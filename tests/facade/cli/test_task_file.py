import io
import json
import os
import tracemalloc

import pytest

from fiamme.cli.input.json_stream import MAX_TASK_BYTES
from fiamme.cli.input.task_file import Task, read_tasks
from fiamme.protocols.errors import UsageError

TASKS = [{"id": "é😀", "text": 'a\u2028"]\n'}, {"id": 2**70, "more": [1.5e30, None, {"x": False}]}]
LINES = "".join(json.dumps(task, ensure_ascii=False) + "\n" for task in TASKS)


class Trickle(io.BytesIO):
    """Cuts the text at every possible place."""

    def read1(self, size):
        return self.read(1)


def read(data, key_field=None, stream=io.BytesIO):
    return list(read_tasks(stream(data), "tasks.jsonl", key_field))


@pytest.mark.parametrize(
    "text",
    [
        LINES,
        LINES.rstrip(),
        "\r\n" + LINES.replace("\n", "\r\n \r\n"),
        LINES.replace("\n", "\r"),
        LINES.replace("\n", "\n\ufeff"),
        json.dumps(TASKS),
        json.dumps(TASKS, indent=2) + "\n",
        "".join(json.dumps(task, indent=2) for task in TASKS),
    ],
    ids=["lines", "no last end", "crlf", "cr", "joined", "array", "pretty array", "objects"],
)
def test_files_as_people_save_them(text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
        tasks = read(text.encode(encoding), "id")
        assert [json.loads(task.body.decode()) for task in tasks] == TASKS
        assert [task.key for task in tasks] == ["é😀", str(2**70)]
        assert read(text.encode(encoding), "id", Trickle) == tasks


@pytest.mark.parametrize(
    ("data", "tasks"),
    [
        (b"", []),
        (b"[ ]\n", []),
        (b'\n10.50\n\n"a"\n-1e5', [(b"10.50", 2), (b'"a"', 4), (b"-1e5", 5)]),
        (b"[1, 2]\n[3]\n", [(b"[1, 2]", 1), (b"[3]", 2)]),
        (b"[\n[1,\n 2],\n345]", [(b"[1,2]", 2), (b"345", 4)]),
    ],
)
def test_bodies_and_lines(data, tasks):
    expected = [Task(body, None, line) for body, line in tasks]
    assert read(data) == read(data, stream=Trickle) == expected


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (b'{"id": 2\n{"id": 3}', "bad JSON: expecting ',' delimiter on line 4"),
        (b'{"id": ', "the file ends inside this task"),
        (b'{"id": 2, "x": NaN}', "no NaN"),
        (b'{"id": "caf\xe9"}', "not UTF-8"),
        (b'{"id": "\\ud800"}', "surrogate"),
        (b"// two", "no comments"),
        (b"2026-12-25", "one task on a line"),
        (b"[" * 100_000, "100 levels"),
        (b'{"Id": 2}', "did you mean 'Id'?"),
        (b'{"name": 2}', "its fields are: 'name'"),
        (b'{"id": null}', "is null"),
        (b'{"id": ""}', "is empty"),
        (b'{"id": [2]}', "is an array"),
        (b"2", "not an object"),
        (b'{"id": "' + b"x" * 2 * MAX_TASK_BYTES, "8 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_task_is_named_by_line_after_the_good_ones(bad, message):
    tasks = read_tasks(io.BytesIO(b'{"id": 1}\r\n\r\n' + bad), "tasks.jsonl", "id")
    assert next(tasks).key == "1"
    with pytest.raises(UsageError, match=r"^tasks\.jsonl, line 3: ") as raised:
        next(tasks)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"[{},\n{}", "line 2: the array has no closing"),
        (b"[{}\n{}]", "line 2: bad JSON: expecting ','"),
        (b"[{}]\n{}", "line 2: there is more after the array"),
        ("{}\n{}".encode("utf-16")[:-1], "line 2: from here on the text is damaged"),
    ],
)
def test_broken_files(data, message):
    with pytest.raises(UsageError, match=message):
        read(data)


def test_a_whole_number_is_one_key_however_it_was_exported():
    tasks = read(b'{"id": 120}{"id": 120.0}{"id": "120"}{"id": "120.0"}', "id")
    assert [task.key for task in tasks] == ["120", "120", "120", "120.0"]


@pytest.mark.parametrize("body", [b'{"a": 1}', b"{}", b"7"])
def test_a_task_on_a_pipe_arrives_before_the_pipe_closes(body):
    reading, writing = os.pipe()
    with open(reading, "rb") as stream, open(writing, "wb", buffering=0) as writer:
        tasks = read_tasks(stream, "stdin", None)
        for line in (1, 2):
            writer.write(body + b"\n")
            assert next(tasks) == Task(body, None, line)


def test_a_long_array_on_one_line_is_not_held_in_memory():
    member = json.dumps({"text": "x" * 100_000}).encode()
    stream = io.BytesIO(b"[" + b",".join([member] * 500) + b"]")
    tracemalloc.start()
    try:
        assert sum(task.body == member for task in read_tasks(stream, "f", None)) == 500
        assert tracemalloc.get_traced_memory()[1] < 3 * MAX_TASK_BYTES
    finally:
        tracemalloc.stop()
