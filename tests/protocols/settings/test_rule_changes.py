"""What a start may change in the rules, and the settings for plain subjects and the broker."""

from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fiamme.protocols.errors import SettingsError
from fiamme.protocols.settings.file import settings_from
from fiamme.protocols.settings.rule_changes import next_rules
from fiamme.protocols.settings.rules import Rule, Rules

PATTERNS = ["a", "a.>", "a.*", "a.b", "*.b", "*.*", "a.*.b", "*.b.>", "a.*.*", ">"]
SUBJECTS = [".".join(words) for n in range(1, 5) for words in product("abc", repeat=n)]
retentions = st.sampled_from([200.0, 300.0, 400.0])
any_rules = st.builds(
    lambda default, tables: Rules(
        default=Rule(retention=default),
        subjects=tuple(Rule(pattern=p, retention=seconds) for p, seconds in tables.items()),
    ),
    retentions,
    st.dictionaries(st.sampled_from(PATTERNS), retentions, max_size=4),
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(any_rules, any_rules)
def test_only_apply_shortens_any_subjects_retention(current, wanted):
    rules, warnings = next_rules(current, wanted)
    for subject in SUBJECTS:
        assert rules.for_subject(subject).retention >= current.for_subject(subject).retention
    assert bool(warnings) == ((rules.default, rules.subjects) != (wanted.default, wanted.subjects))
    assert {rule.pattern for rule in current.all()} <= {rule.pattern for rule in rules.all()}
    assert next_rules(rules, wanted)[0].default == rules.default
    forced, warnings = next_rules(rules, wanted, force=True)
    assert (forced.default, forced.subjects, warnings) == (wanted.default, wanted.subjects, [])


@pytest.mark.parametrize(
    ("text", "size"), [("1GB", 10**9), ("64MiB", 2**26), ("1.5 kb", 1500), (4096, 4096)]
)
def test_sizes(text, size):
    assert settings_from({"broker": {"max_bytes": text}}, "config").broker.max_bytes == size


@pytest.mark.parametrize(
    ("table", "cure"),
    [
        ({"broker": {"max_bytes": "lots"}}, "not a size"),
        ({"broker": {"max_bytes": 0}}, "not a size"),
        ({"broker": {"domain": "a.b"}}, "cannot name a JetStream domain"),
        ({"subjects": {"a.>": {"stream": "A B"}}}, "cannot name a stream"),
        ({"subjects": {">": {"plain": True}}}, "a word of your own"),
        ({"subjects": {"fiamme.>": {"plain": True}}}, "a word of your own"),
        ({"subjects": {"a.>": {"plain": True}, "a.b": {"plain": False}}}, "narrower tables"),
    ],
)
def test_mistakes(table, cure):
    with pytest.raises(SettingsError, match=cure):
        settings_from(table, "config")
