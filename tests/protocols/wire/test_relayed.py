"""A message to which another service has copied the headers of one of ours."""

from msgspec.structs import replace

from fiamme.protocols.wire import foreign, headers, identity

NOW = 1_772_352_000


def relay(parent, body=b'{"n": 1}'):
    return foreign.relayed("checked", headers.render(parent), body, (NOW + 1) * 10**9)


def task():
    return identity.task("check", b"text", "text/plain", NOW, key="k", intent="Ship it")


def test_it_is_a_child_that_keeps_nothing_of_its_parents_identity():
    parent = task()
    parent.reply = "token"
    child, block, _ = relay(parent)
    assert (child.session, child.parent, child.chain.hop) == (parent.session, parent.id, 1)
    assert (child.key, child.reply, child.content_type) == (None, None, None)
    assert headers.read("checked", block) == child and child.intent == "Ship it"
    assert child.id == relay(parent, b'{"n":1}')[0].id != relay(parent, b'{"n":2}')[0].id


def test_a_chain_that_cannot_go_on_is_left_to_be_stamped():
    parent = task()
    parent.chain = replace(parent.chain, hop=2**31 - 1)
    assert relay(parent) is None
