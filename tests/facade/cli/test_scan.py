import json

import pytest

from fiamme.cli.actions.scan import scan
from fiamme.cli.input.conversations import read_conversations
from fiamme.cli.input.task_file import read_tasks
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
        scan([file], as_json=as_json, limits=limits)
        out, err = capsys.readouterr()
        return ([json.loads(line) for line in out.splitlines()] if as_json else out), err

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_conversation_gets_the_verdict_of_the_bus(run, encoding):
    loop, work = conversation(THANKS["chinese"] * 2, id="loop"), conversation(WORK["italian"])
    lines, summary = run(loop, work, conversation([]), conversation(["hi"]), encoding=encoding)
    on_the_bus = chain(THANKS["chinese"] * 2, "ba")
    reason = f"{on_the_bus[-1].cycle}: {on_the_bus[-1].stop.reason}"
    assert [{key: line[key] for key in ("id", "stopped_at", "reason")} for line in lines] == [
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
    assert squeezed(out)[-8:] == [
        "Holds False holds Lasting loops All loops Median delay",
        f"fiamme 0.0% (0/1) 100.0% (1/1) 50.0% (1/2) {stop - 2}",
        "hop cap 25 0.0% (0/1) 100.0% (1/1) 100.0% (2/2) 14",
        "hop cap 16 100.0% (1/1) 100.0% (1/1) 50.0% (1/2) 14",
        "same text three times 0.0% (0/1) 100.0% (1/1) 50.0% (1/2) 2",
        "",
        "Warnings Healthy messages All loops Median delay",
        "fiamme 0.0% (0/20) 100.0% (2/2) 1.5",
    ]


def squeezed(out):
    return [" ".join(line.split()) for line in out.splitlines()]


def test_several_files_are_reported_by_system(tmp_path, capsys):
    loop, work = conversation(["again"] * 30), conversation(WORK["english"])
    files = {
        tmp_path / "one.jsonl": [loop | {"system": "crew", "label": "healthy"}, work],
        tmp_path / "two.jsonl": [work | {"system": "crew", "label": "healthy"}],
    }
    for file, conversations in files.items():
        file.write_text("\n".join(map(json.dumps, conversations)))
    scan(list(files), as_json=False, limits=DEFAULTS)
    lines = squeezed(capsys.readouterr().out)
    assert lines[2:4] == [
        f"{tmp_path}/two.jsonl: 1: runs to the end",
        "Conversations stopped: 1 of 3",
    ]
    assert {"crew 2 1 1", "crew 50.0% (1/2) - - -", "crew 50.0% (25/50) - -"} <= set(lines)


def openai_round(n, commands, reply):
    calls = [
        {"id": f"c{n}{at}", "function": {"name": "sh", "arguments": json.dumps({"run": command})}}
        for at, command in enumerate(commands)
    ]
    yield {"role": "assistant", "content": None, "tool_calls": calls}
    yield from ({"role": "tool", "tool_call_id": call["id"], "content": reply} for call in calls)


def anthropic_round(n, commands, reply):
    uses = [
        {"type": "tool_use", "id": f"t{n}{at}", "name": "sh", "input": {"run": command}}
        for at, command in enumerate(commands)
    ]
    thinking = {"type": "thinking", "thinking": f"Round {n}.", "signature": "x"}
    text = [{"type": "text", "text": reply}]
    yield {"role": "assistant", "content": [thinking, *uses]}
    results = [{"type": "tool_result", "tool_use_id": use["id"], "content": text} for use in uses]
    yield {"role": "user", "content": results}


@pytest.mark.parametrize("rounds", [openai_round, anthropic_round])
def test_chat_logs_are_judged_by_their_tool_calls_and_not_by_call_ids(run, rounds):
    def chat(commands):
        task = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Tidy up."}]
        return {"messages": task + [m for n in range(20) for m in rounds(n, commands(n), "ok")]}

    (stuck, working, side_by_side), _ = run(
        chat(lambda n: ["ls"]),
        chat(lambda n: [f"rm {n}.tmp"]),
        chat(lambda n: [f"rm {n}/{each}.tmp" for each in range(15)]),
    )
    assert (stuck["stopped_at"], stuck["warnings"][0]) == (11, 7)
    assert stuck["reason"].startswith("assistant → tools → assistant")
    assert working["warnings"] == side_by_side["warnings"] == []


def test_a_new_screenshot_is_progress_and_the_same_one_is_not(run):
    def browsing(picture):
        def round(n):
            image = {"type": "image", "source": {"type": "base64", "data": picture(n) * 3000}}
            call, _ = anthropic_round(n, ["scroll"], "")
            return call, {"role": "user", "content": [{"type": "tool_result", "content": [image]}]}

        return {"messages": [message for n in range(20) for message in round(n)]}

    lines, _ = run(browsing(lambda n: f"QUJD{n}"), browsing(lambda n: "QUJD"))
    assert [line["stopped_at"] is None for line in lines] == [True, False]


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
        ({"messages": [{"role": "user"}]}, "`content`"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "x"}]}]}, "`function`"),
        ({"messages": [{"role": "assistant", "tool_calls": "ls"}]}, "Expected `array`"),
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
    assert first.turns[0].body.decode().startswith("\\ud83d 😀 \ufffd")
    assert (first.turns, second.id) == (second.turns, 2)
    with file.open("rb") as stream, pytest.raises(UsageError, match=r"surrogate|not UTF-8"):
        next(read_tasks(stream, "log.jsonl", None))


def test_a_missing_or_empty_file_is_refused(run, tmp_path):
    with pytest.raises(UsageError, match="holds no conversation"):
        run()
    with pytest.raises(UsageError, match=r"cannot read .*absent"):
        scan([tmp_path / "absent"], as_json=False, limits=DEFAULTS)
