import json
import runpy
from pathlib import Path

import pytest

from fiamme.testing import Harness

EXAMPLES = Path(__file__).parents[3] / "examples"


async def test_night_shift_posts_one_article_through_every_crash(nats_binary):
    example = runpy.run_path(str(EXAMPLES / "night_shift.py"))
    agents = [example[name] for name in ("writer", "reviewer", "publisher")]
    async with Harness(*agents, crash=True) as harness:
        for title in ["On stopping"] * 5 + [" "]:
            await harness.publish("articles.draft", {"title": title})
        await harness.settle()
        harness.crash_report().assert_clean()
        [incident] = await harness.incidents()
    [post] = map(json.loads, Path("blog.jsonl").read_bytes().splitlines())
    assert post["title"] == "On stopping" and "once is enough" in post["text"]
    assert (incident.agent, incident.reason) == ("reviewer", "Reject: the article has no title")


@pytest.mark.once_only
async def test_stay_on_task_pins_one_agent_back_and_halts_the_other(nats_binary, capsys):
    pytest.importorskip("onnxruntime")
    from fiamme.bus.meter.model import OnnxModel

    example = runpy.run_path(str(EXAMPLES / "stay_on_task.py"))
    try:
        OnnxModel(example["METER"])
    except OSError as error:
        pytest.skip(f"the model cannot be fetched: {error}")
    await example["main"]()
    heedful, heedless = capsys.readouterr().out.split("heedless:")
    assert " pin " in heedful and "replan" not in heedful and "finished" in heedful
    assert " replan " in heedless and "heedless is halted in a drift incident" in heedless
