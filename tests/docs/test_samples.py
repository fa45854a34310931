"""Every sample in the manual runs. README.md in this folder has the rules."""

import sys
from types import ModuleType

import pytest

from fiamme.testing.harness import SharedBroker
from tests.support import OtlpReceiver

from .pages import PAGES, ROOT, blocks
from .python import Interpreter
from .reader import Reader
from .shell import COLLECTOR, Shell

pytestmark = pytest.mark.once_only


@pytest.fixture(scope="module")
def fiamme_harness(nats_binary, tmp_path_factory):
    """What the plugin's fixture gives, whether or not its entry point is installed."""
    broker = SharedBroker(tmp_path_factory.mktemp("manual"))
    yield broker.harness
    broker.close()


@pytest.fixture
def collector():
    with OtlpReceiver() as receiver:
        yield receiver


@pytest.fixture
def reader(request, tmp_path, tmp_path_factory, monkeypatch, nats_binary, collector):
    if sys.dont_write_bytecode:  # or each command spends most of its time compiling
        monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))
    folder, scratch = tmp_path / "project", tmp_path / "scratch"
    folder.mkdir()
    scratch.mkdir()
    monkeypatch.setenv("HOME", str(scratch))  # where `once` keeps its ledger
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setitem(sys.modules, "sample", module := ModuleType("sample"))
    shell = Shell(folder, scratch, collector)
    yield Reader(folder, scratch, shell, Interpreter(module, request.getfixturevalue), nats_binary)
    shell.close()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name
)
def test_a_reader_can_follow_the_page(page, reader, collector):
    reader.follow(page)

    for block in blocks(page):
        if COLLECTOR in block.text and not block.not_run:
            assert collector.spans, f"{block} exported nothing"
        if block.language == "text" and block.text.startswith("send "):
            assert block.text.splitlines() == list(draw(collector.spans))


def draw(spans, parent=None, depth=0):
    for span in spans:
        if span.parent_id == parent:
            yield ("   " * (depth - 1) + "└─ " if depth else "") + span.name
            yield from draw(spans, span.span_id, depth + 1)


@pytest.mark.parametrize(
    ("language", "sample", "complaint"),
    [
        ("python", "ctx.publish('a.b', wait='1s')", "unexpected keyword"),
        ("python", "@writer.on('a')\nasync def f(order: Order, ctx):\n    ctx.send()", "'send'"),
        ("python", "def test_it():\n    assert 1 + 1 == 3, 'sums'", "sums"),
        ("python", "# unused.py\nx = 1", "no command runs"),
        ("toml", "[defaults]\ndedup_windw = '2m'", "dedup_windw"),
        ("sh", "false", "exited with 1"),
        ("console", "$ echo 2 stopped in 3ms\n1 stopped in 1.5s", "did not print"),
        ("ruby", "puts 1", "known language"),
    ],
)
def test_a_wrong_sample_fails(language, sample, complaint, reader, tmp_path):
    page = tmp_path / "wrong.md"
    page.write_text(f"```{language}\n{sample}\n```\n")
    with pytest.raises(Exception, match=complaint):
        reader.follow(page)
