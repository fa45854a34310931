import json

import pytest

from fiamme.cli.input.conversations import read_conversations
from fiamme.cli.input.task_file import read_tasks
from fiamme.cli.scan import scan
from fiamme.protocols.errors import UsageError
from fiamme.protocols.loops.limits import LoopLimits
from tests.protocols.loops.chains import DEFAULTS, chain
from tests.protocols.loops.small_talk import THANKS, WORK


def conversation(texts, **fields):
    return {"messages": [{"from": "ab"[n % 2], "text": t} for n, t in enumerate(texts)], **fields}


@pytest.fixture
def run(tmp_path, capsys):
    def run(*conversations, as_json=True, limits=DEFAULTS, encoding="utf-8"):
        file = tmp_path / "log.jsonl"
        file.write_text("".join(json.dumps(each) + "\r\n" for each in conversations), encoding)
        scan(file, as_json=as_json, limits=limits)
        out, err = capsys.readouterr()
        return ([json.loads(line) for line in out.splitlines()] if as_json else out), err

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_conversation_gets_the_verdict_of_the_bus(run, encoding):
    loop, work = conversation(THANKS["chinese"], id="loop"), conversation(WORK["italian"])
    lines, summary = run(loop, work, conversation([]), conversation(["hi"]), encoding=encoding)
    on_the_bus = chain(THANKS["chinese"], "ba")
    reason = f"{on_the_bus[-1].cycle}: {on_the_bus[-1].stop.reason}"
    assert lines == [
        {"id": "loop", "stopped_at": len(on_the_bus) - 1, "reason": reason},
        *({"id": line, "stopped_at": None, "reason": None} for line in (2, 3, 4)),
    ]
    assert summary == "Conversations stopped: 1 of 4\n"


def test_structured_text_and_the_limits_count(run):
    pages, stuck = conversation({"page": n} for n in range(30)), conversation([{"page": 1}] * 30)
    lines, _ = run(pages, stuck)
    assert [line["stopped_at"] is None for line in lines] == [True, False]
    lines, _ = run(pages, stuck, limits=LoopLimits(max_hops=20, patience=0))
    assert [line["stopped_at"] for line in lines] == [20, 20]
    assert "max_hops" in lines[0]["reason"]


def test_labels_are_scored_beside_the_simple_rules(run):
    stop = len(chain(["again"] * 30)) - 1
    out, _ = run(
        conversation(["again"] * 30, label="loop", onset=2),
        conversation(["again"] * 30, label="loop", onset=20),  # stopped too early: a miss
        conversation([f"page {n}" for n in range(20)], label="Healthy ", onset=None),
        conversation(["again"] * 30, label="billing"),
        as_json=False,
    )
    assert [" ".join(line.split()) for line in out.splitlines()[-4:]] == [
        f"fiamme 50.0% (1/2) 0.0% (0/1) {stop - 2}",
        "hop cap 25 100.0% (2/2) 0.0% (0/1) 14",
        "hop cap 16 50.0% (1/2) 100.0% (1/1) 14",
        "same text three times 50.0% (1/2) 0.0% (0/1) 2",
    ]


def test_names_stay_text_in_the_terminal(run):
    messages = [{"from": "\x1b[2J[bold]a", "text": "x"}] * 9
    out, _ = run({"id": "\x1b]0;title\x07\nforged", "messages": messages}, as_json=False)
    assert all(line.isprintable() for line in out.split("\n"))
    assert out.count("\n") == 2
    assert "[bold]a" in out


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"turns": []}, "`messages`"),
        ({"messages": [{"from": "a"}]}, "`text`"),
        ({"messages": [{"text": "x"}]}, "`from`"),
        (conversation([], label="loop", onset="soon"), "onset"),
        ("hello", "Expected `object`"),
    ],
)
def test_a_bad_conversation_is_named_by_its_line(run, capsys, bad, cause):
    with pytest.raises(UsageError, match=f"log.jsonl, line 2: .*({cause})"):
        run(conversation(["hi"]), bad)
    assert capsys.readouterr().out.count("\n") == 1


@pytest.mark.parametrize("cut", [rb"\ud83d", rb"\uDE00 x", rb"\ud83d\ud83d", b"\xf0\x9f..."])
def test_a_cut_emoji_is_read_here_and_refused_as_a_task(tmp_path, cut):
    line = rb'{"messages": [{"from": "a", "text": "\\ud83d \ud83d\ude00 %b"}]}' % cut
    (file := tmp_path / "log.jsonl").write_bytes(line + b"\n" + line)
    first, second = read_conversations(file)
    assert first.messages[0].text.startswith("\\ud83d 😀 \ufffd")
    assert (first.turns(), second.id) == (second.turns(), 2)
    with file.open("rb") as stream, pytest.raises(UsageError, match=r"surrogate|not UTF-8"):
        next(read_tasks(stream, "log.jsonl", None))


def test_a_missing_or_empty_file_is_refused(run, tmp_path):
    with pytest.raises(UsageError, match="holds no conversation"):
        run()
    with pytest.raises(UsageError, match=r"cannot read .*absent"):
        scan(tmp_path / "absent", as_json=False, limits=DEFAULTS)
