"""NKeys, and the JWTs of an operator, an account and a user, as `nsc` would make them."""

import base64
import json
import os
import time

import nkeys

PREFIXES = {
    "operator": nkeys.PREFIX_BYTE_OPERATOR,
    "account": nkeys.PREFIX_BYTE_ACCOUNT,
    "user": nkeys.PREFIX_BYTE_USER,
}
NO_LIMITS = {"subs": -1, "data": -1, "payload": -1}
JETSTREAM = {"conn": -1, "mem_storage": -1, "disk_storage": -1, "streams": -1, "consumer": -1}


class Key:
    def __init__(self, kind):
        self.kind = kind
        self.seed = nkeys.encode_seed(os.urandom(32), PREFIXES[kind]).decode()
        self._pair = nkeys.from_seed(bytearray(self.seed.encode()))
        self.public = self._pair.public_key.decode()

    def vouch_for(self, subject, **claims):
        header = {"typ": "JWT", "alg": "ed25519-nkey"}
        body = {
            "iat": int(time.time()),
            "iss": self.public,
            "sub": subject.public,
            "nats": {"type": subject.kind, "version": 2, **claims},
        }
        signed = ".".join(_base64(json.dumps(part).encode()) for part in (header, body))
        return f"{signed}.{_base64(self._pair.sign(signed.encode()))}"


def operator_config(account):
    operator, system = Key("operator"), Key("account")
    return f"""
        operator: "{operator.vouch_for(operator)}"
        system_account: {system.public}
        resolver: MEMORY
        resolver_preload: {{
          {system.public}: "{operator.vouch_for(system)}"
          {account.public}: "{operator.vouch_for(account, limits=NO_LIMITS | JETSTREAM)}"
        }}
    """


def creds(account, user):
    return (
        f"-----BEGIN NATS USER JWT-----\n{account.vouch_for(user, **NO_LIMITS)}\n"
        "------END NATS USER JWT------\n\n"
        f"-----BEGIN USER NKEY SEED-----\n{user.seed}\n------END USER NKEY SEED------\n"
    )


def _base64(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")
