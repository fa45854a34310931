from fiamme.bus.reports.messages import Step, TracedMessage
from fiamme.ui.waterfall import DEEPEST, LATEST_PARTS, PAGE, FoldLine, waterfall


def message(n, depth, state="done", **fields):
    return TracedMessage(
        id=f"{n:016x}{0:016x}",
        parent=None,
        depth=depth,
        hop=depth,
        subject=f"work.{n}",
        sender="boss",
        agent="worker",
        state=state,
        time=float(n),
        finished=n + 1.0 if state == "done" else None,
        **fields,
    )


def every_line(messages, unfolded=(), only_trouble=False):
    pages = waterfall(messages, 1e6, 0, unfolded, only_trouble).pages
    views = [waterfall(messages, 1e6, page, unfolded, only_trouble) for page in range(pages)]
    assert all(len(view.lines) <= PAGE for view in views)
    return [line for view in views for line in view.lines]


def test_siblings_fold_but_one_whose_descendant_is_held_stays_in_sight():
    messages = [message(0, 0)]
    for n in range(1, 300, 2):
        messages += [message(n, 1), message(n + 1, 2, "held" if n == 201 else "done")]
    *shown, fold = every_line(messages)
    assert [(line.message.subject, line.indent) for line in shown] == [
        ("work.0", 0),
        ("work.201", 1),
        ("work.202", 2),
    ]
    assert (fold.states, fold.descendants, fold.subjects) == ({"done": 149}, 149, 149)
    opened = [line for line in every_line(messages, {fold.key}) if not isinstance(line, FoldLine)]
    assert sorted(line.message.id for line in opened) == [each.id for each in messages]


def test_a_long_chain_is_paged_and_keeps_one_indent():
    messages = [*(message(n, n) for n in range(1999)), message(1999, 1999, "held")]
    assert {line.indent for line in every_line(messages)} == {0}
    assert [line.message.state for line in every_line(messages, only_trouble=True)] == ["held"]
    view = waterfall(messages, 1e6, 999, (), False)
    assert (view.page, view.pages) == (19, 20)
    assert view.end == 1999, "waiting for a person does not stretch the axis"


def test_indents_and_parts_are_bounded():
    comb = [message(2 * n + leaf, n + 1) for n in range(30) for leaf in (1, 2)]
    steps = [Step(str(n), n, n) for n in range(LATEST_PARTS + 7)]
    lines = every_line([message(0, 0, steps=steps), *comb])
    assert max(line.indent for line in lines) == DEEPEST
    assert (lines[0].left_out, lines[0].message.steps[-1]) == (7, steps[-1])
