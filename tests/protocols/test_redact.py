import pytest

from fiamme.protocols.secrets import redact


@pytest.mark.parametrize(
    "shown",
    [
        "nats://***@host:4222",
        "tls://ann:***@[::1]:4222",
        "ann:***@host:4222",
        "nats://***@one:1, nats://ann:***@two:2",
        "postgresql://ann:***@host/db?sslmode=require",
        "postgresql:///db?password=***&sslpassword=***&port=1",
    ],
)
def test_secrets_are_hidden_whatever_they_hold(shown):
    for secret in ("hunter2", "a/b#c?d", "a@b", "a,b c", "[a"):
        assert redact(shown.replace("***", secret)) == shown


def test_a_malformed_address_loses_too_much_rather_than_too_little():
    for text in ("host=db password=hunter@2", "nats:/hunter2@host", "nats://a:hunter?token=2@host"):
        assert "hunter" not in redact(text)


def test_other_addresses_are_unchanged():
    for url in ("", "nats://host:4222", "postgres://ann@host/db", "/home/a@b/x.db", "nats://["):
        assert redact(url) == url
