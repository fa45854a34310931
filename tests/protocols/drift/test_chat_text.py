import msgspec

from fiamme.protocols.drift.text import text_of


def test_a_nudge_does_not_hide_what_the_assistant_just_said():
    said = [
        ("assistant", "old news"),
        ("user", "go on"),
        ("assistant", "on football"),
        ("user", "go on"),
    ]
    history = [{"role": role, "content": content} for role, content in said]
    assert text_of(msgspec.json.encode(history)) == "on football\ngo on"
    assert text_of(msgspec.json.encode(history[:-1])) == "on football"
