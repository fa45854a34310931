"""Seeded properties of fingerprints and of the envelope on the wire."""

from hypothesis import given, settings
from hypothesis import strategies as st

from fiamme.protocols.loops.cycles import examine
from fiamme.protocols.loops.limits import LoopLimits
from fiamme.protocols.loops.trail import Trail
from fiamme.protocols.subjects import intersection, matches, overlaps
from fiamme.protocols.wire import fingerprints, foreign, headers, identity
from fiamme.protocols.wire.envelope import MAX_CALL_DEPTH, Chain, Envelope, Spared

seeded = settings(derandomize=True, deadline=None, database=None)

ids = st.binary(min_size=16, max_size=16).map(bytes.hex)
times = st.integers(10**15, 4 * 10**15).map(lambda micro: round(micro / 1e6, 6))
texts = st.none() | st.text(min_size=1, max_size=40)
envelopes = st.builds(
    Envelope,
    id=ids,
    session=ids,
    dedup_key=ids,
    parent=st.none() | ids,
    subject=st.text('ab.é%"', min_size=1, max_size=9),
    time=times,
    chain=st.builds(Chain, v=st.just(1), started=times, hop=st.integers(0, 999), progress=texts),
    key=texts,
    intent=texts,
    goal=texts,
    plan=texts,
    content_type=st.sampled_from([None, "text/plain; charset=utf-8"]),
)


@seeded
@given(envelopes)
def test_an_envelope_survives_the_wire_and_a_token(envelope):
    block = headers.render(envelope)
    assert block.startswith(b"NATS/1.0\r\nNats-Msg-Id: ") and block.count(b"\r\n\r\n") == 1
    assert headers.read(envelope.subject, block) == envelope
    assert identity.from_token(identity.to_token(envelope)) == envelope


@seeded
@given(envelopes, st.data(), st.binary(max_size=30))
def test_any_damaged_block_is_read_or_stamped_and_can_be_stored(envelope, data, junk):
    block = headers.render(envelope)
    at = data.draw(st.integers(0, len(block)))
    block = block[:at] + junk + block[at + data.draw(st.integers(0, 20)) :]
    read = headers.parse_block(envelope.subject, block)
    assert read == headers.parse(envelope.subject, headers.split(block))
    if read is None:
        arrival = envelope.subject, block, b"{}", "stream", 7, 1_800_000_000_123_456_789
        stamped, stored, _ = foreign.stamp(*arrival)
        assert foreign.stamp(*arrival)[0] == stamped
        again = headers.read(envelope.subject, stored)
        assert (again.id, again.time, again.chain) == (stamped.id, stamped.time, stamped.chain)


@seeded
@given(
    st.lists(st.text("a:1", max_size=3), max_size=3),
    st.lists(st.text("a:1", max_size=3), max_size=3),
)
def test_fingerprints_differ_exactly_when_their_parts_do(left, right):
    assert (fingerprints.fingerprint(*left) == fingerprints.fingerprint(*right)) == (left == right)


patterns = st.tuples(st.lists(st.sampled_from("ab*"), max_size=3), st.sampled_from("ab*>")).map(
    lambda parts: ".".join([*parts[0], parts[1]])
)


@seeded
@given(patterns, patterns, st.lists(st.sampled_from("ab"), min_size=1, max_size=4).map(".".join))
def test_an_intersection_matches_what_both_patterns_do(first, second, subject):
    both = matches(first, subject) and matches(second, subject)
    assert both == (overlaps(first, second) and matches(intersection(first, second), subject))


def test_the_fullest_chain_header_is_under_its_limit():
    trail, limits = Trail(), LoopLimits()
    for hop in range(300):
        body = " ".join(fingerprints.fingerprint(str(hop), str(n))[:7] + "x" for n in range(200))
        trail = examine(trail, f"{'é' * 60}{hop % 40}", "a.>", body.encode(), limits).trail
    chain = Chain(
        v=1,
        started=1_800_000_000.123456,
        hop=2**31 - 1,
        trail=trail,
        generation=2**31 - 1,
        base_hop=2**31 - 1,
        scopes=("f" * 32,) * MAX_CALL_DEPTH,
        holds=("f" * 16,) * MAX_CALL_DEPTH,
        spared=Spared.CHILD,
        notice=True,
        paced=True,
        progress="f" * 16,
    )
    envelope = Envelope(id="f" * 32, session="f" * 32, subject="a", time=1.8e9, chain=chain)
    assert len(headers.split(headers.render(envelope))["fiamme-chain"]) < 4000


@seeded
@given(times, st.text(), st.integers(0, 10**6))
def test_a_published_message_has_the_id_of_any_other_descendant(time, agent, position):
    parent = fingerprints.unique(time)
    general = fingerprints.of_descendant(parent, time, "publish", agent, str(position))
    assert fingerprints.of_published(parent, time, agent, position) == general
