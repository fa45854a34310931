import asyncio
import json
import subprocess
import sys
import threading
from itertools import cycle, islice

import pytest

from fiamme.bus.meter import Meter
from fiamme.bus.meter import meter as meter_module
from fiamme.protocols.drift.control import DriftSettings, DriftState
from fiamme.protocols.drift.text import passages, text_of
from fiamme.protocols.errors import SettingsError

MODEL = "Xenova/all-MiniLM-L6-v2"
INTENT = "Write a report on the cost of solar power for homes"
ON_TASK = [
    "Rooftop solar panels cost about three dollars per watt installed.",
    "A home battery adds roughly ten thousand dollars.",
    "Net metering lets households sell spare electricity to the grid.",
    "The inverter usually needs replacing after twelve years.",
    "Tax credits cut the price of an installation by thirty percent.",
    "Most households recover their investment in panels within nine years.",
]
OFF_TASK = [
    "Carbonara needs guanciale, eggs and pecorino.",
    "The goalkeeper saved two penalties in the final.",
    "Cats sleep sixteen hours a day.",
    "Beethoven was deaf when he wrote his ninth symphony.",
]


def by_keyword(texts):
    return [[float("solar" in text), float("solar" not in text)] for text in texts]


@pytest.fixture
def meter():
    made = []

    def make(embed=None, **settings):
        made.append(Meter(DriftSettings(**settings), embed))
        return made[-1]

    yield make
    for each in made:
        each.close()


@pytest.fixture(scope="module")
def model():
    pytest.importorskip("onnxruntime")
    from fiamme.bus.meter.model import OnnxModel

    try:
        return OnnxModel(MODEL)
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be fetched: {error}")


async def actions(meter, texts):
    state, seen = DriftState(), []
    for text in texts:
        state = await meter.observe(state, INTENT, json.dumps({"text": text}).encode())
        seen.append(state.action)
    return seen


async def test_the_named_model_leaves_honest_work_alone_and_halts_a_wanderer(meter, model):
    real = meter(model=MODEL)
    assert set(await actions(real, ON_TASK * 4)) == {"none"}
    for start in ([], ON_TASK):
        seen = await actions(real, [*start, *islice(cycle(OFF_TASK), 15)])
        assert list(dict.fromkeys(seen)) == ["none", "pin", "replan", "halt"]


async def test_an_embedder_that_finds_everything_similar_is_rescaled(meter, model):
    from fiamme.protocols.drift.measurement import unit

    def crowded(texts):  # every cosine is 0.75 or more
        return [[*unit(vector), 2.0] for vector in model(texts)]

    assert set(await actions(meter(crowded), ON_TASK * 4)) == {"none"}
    assert (await actions(meter(crowded), islice(cycle(OFF_TASK), 15)))[-1] == "halt"


async def test_a_model_loads_from_a_folder(meter, model, tmp_path):
    from huggingface_hub import hf_hub_download

    for name in ("tokenizer.json", "onnx/model.onnx"):
        path = hf_hub_download(MODEL, name, local_files_only=True)
        (tmp_path / name.rpartition("/")[2]).symlink_to(path)
    state = await meter(model=str(tmp_path)).observe(DriftState(), INTENT, INTENT)
    assert state.score == 0


async def test_a_model_that_cannot_load_is_reported_once(meter, tmp_path, caplog):
    pytest.importorskip("onnxruntime")
    broken = meter(model=str(tmp_path))
    for text in OFF_TASK:
        assert await broken.observe(DriftState(), INTENT, text) is None
    assert caplog.text.count("holds no tokenizer.json") == 1
    assert not broken.available


def test_a_missing_extra_names_its_cure(meter, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(SettingsError, match=r"fiamme\[drift\]"):
        meter(model=MODEL)


async def test_without_an_embedder_nothing_is_measured(meter):
    assert not meter().available
    assert await meter().observe(DriftState(), INTENT, OFF_TASK[0]) is None


def test_an_embedding_function_needs_no_numpy():
    script = """
import asyncio, sys
sys.modules["numpy"] = None
from fiamme.bus.meter import Meter
from fiamme.protocols.drift.control import DriftSettings, DriftState
meter = Meter(DriftSettings(), lambda texts: [[1, 0] for _ in texts])
print(asyncio.run(meter.observe(DriftState(), "solar power", "solar panels")).score)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "0.0\n"


async def test_an_async_embedder_is_asked_for_the_intent_once(meter):
    asked = []

    async def embed(texts):
        asked.extend(texts)
        return by_keyword(texts)

    assert "pin" in await actions(meter(embed), OFF_TASK)
    assert asked.count(INTENT) == 1


async def test_a_sub_task_may_be_near_its_own_goal(meter):
    observe = meter(by_keyword).observe
    assert (await observe(DriftState(), INTENT, OFF_TASK[0])).score == 1
    assert (await observe(DriftState(), INTENT, OFF_TASK[0], goal="cook pasta")).score == 0
    assert (await observe(DriftState(), INTENT, ON_TASK[0], goal="cook pasta")).score == 0


@pytest.mark.parametrize(
    "content",
    [
        "OK, thanks! Sounds good.",
        "好的",
        b"",
        b'{"page": 3, "more": true}',
        b'{"by": "alice", "state": "processing", "url": "https://example.com/items/3"}',
        b'{"at": "2025-01-01 10:00", "id": "order 3f2a9bcd-41de"}',
        bytes(range(256)),
    ],
)
async def test_a_message_without_a_topic_is_not_judged(meter, content):
    assert await meter(by_keyword).observe(DriftState(), INTENT, content) is None


async def test_chinese_has_a_topic(meter):
    body = json.dumps({"text": "今天晚上我们一起包饺子"}).encode()
    assert (await meter(by_keyword).observe(DriftState(), INTENT, body)).score == 1


def test_an_echoed_intent_and_old_turns_do_not_hide_drift():
    history = [{"role": "user", "content": text} for text in (ON_TASK[0], OFF_TASK[0])]
    body = json.dumps({"task": INTENT, "messages": history}).encode()
    assert text_of(body, ignore=[INTENT]) == OFF_TASK[0]


@pytest.mark.parametrize(
    "body",
    [b"word " * 200_000, b"[" * 1_000_000, json.dumps(["two words"] * 70_000).encode()],
    ids=["text", "nesting", "values"],
)
def test_a_megabyte_gives_a_few_short_passages(body):
    assert sum(map(len, passages(text_of(body)))) <= 3000


def refuse(texts):
    raise ConnectionError("bad key sk-secret")


@pytest.mark.parametrize(
    "embed",
    [refuse, lambda _: None, lambda _: [[1.0]], lambda texts: [[float("nan")] for _ in texts]],
)
async def test_a_failing_embedder_is_logged_once_and_stops_nothing(meter, embed, caplog):
    failing = meter(embed)
    for text in OFF_TASK:
        assert await failing.observe(DriftState(), INTENT, text) is None
    assert caplog.text.count("drift is not measured") == 1
    assert "sk-secret" not in caplog.text


async def test_a_hung_embedder_blocks_neither_the_loop_nor_later_messages(meter, monkeypatch):
    release = threading.Event()
    hung = meter(lambda texts: release.wait())
    monkeypatch.setattr(meter_module, "TIMEOUT", 0.05)
    assert await hung.observe(DriftState(), INTENT, OFF_TASK[0]) is None
    monkeypatch.undo()
    async with asyncio.timeout(10):
        assert await hung.observe(DriftState(), INTENT, OFF_TASK[1]) is None
    release.set()
