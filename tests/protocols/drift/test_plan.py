import pytest

from fiamme.protocols.drift.plan import MAX_PLAN_BYTES, Plan
from fiamme.protocols.errors import UsageError


def next_hop(plan):
    return Plan.load(plan.dump())


def test_a_plan_reads_the_same_after_a_hop():
    plan = Plan(["find sources", "写草稿\nin two lines"])
    plan.tick(0)
    plan = next_hop(plan)
    assert str(plan) == "- [x] find sources\n- [ ] 写草稿 in two lines"
    assert plan.open == ["写草稿 in two lines"]
    assert [item.done for item in plan] == [True, False]


def test_an_empty_plan_is_false_and_takes_no_room():
    assert not Plan()
    assert Plan().dump() == ""


def test_replace_keeps_what_is_done_and_add_repeats_nothing():
    plan = Plan(["a", "b"])
    plan.tick("a")
    plan.replace(["a", "c"])
    plan.add("a", "c")
    assert str(plan) == "- [x] a\n- [ ] c"


def test_only_ticking_an_inherited_item_is_progress():
    plan = next_hop(Plan(["a"]))
    plan.add("b")
    plan.tick("b")
    assert not plan.advanced
    plan.tick("a")
    assert plan.advanced
    plan = next_hop(plan)
    plan.tick("a")
    assert not plan.advanced


def test_redoing_an_item_is_progress_once():
    plan, progress = Plan(), []
    for _ in range(4):
        plan.add("check again")
        plan = next_hop(plan)
        plan.tick("check again")
        plan.remove("check again")
        progress.append(plan.advanced)
        plan = next_hop(plan)
    assert progress == [True, False, False, False]


def test_the_change_that_passes_the_limit_is_refused_and_undone():
    plan = Plan(["é" * 4000])
    with pytest.raises(UsageError, match="8192"):
        plan.add("fits", "é" * 100)
    assert len(plan) == 1


def test_a_full_plan_can_still_be_worked_off():
    plan = Plan()
    with pytest.raises(UsageError):
        for number in range(MAX_PLAN_BYTES):
            plan.add(str(number))
    for _ in range(3):
        plan.tick(0)
        plan.remove(0)
        assert len(plan.dump()) <= MAX_PLAN_BYTES
        assert list(next_hop(plan)) == list(plan)


@pytest.mark.parametrize("text", ["{", "[]", '{"items":[[1,2]]}', '{"items":[["",0]]}', "\ud800"])
def test_a_garbled_plan_loads_empty(text):
    assert not Plan.load(text)


@pytest.mark.parametrize(
    "misuse",
    [lambda p: p.tick("b"), lambda p: p.remove(1), lambda p: p.add(" "), lambda p: p.add(["b"])],
)
def test_misuse_is_a_usage_error(misuse):
    with pytest.raises(UsageError):
        misuse(Plan(["a"]))
