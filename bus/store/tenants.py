"""Keeping tenants apart in the ledger, and away from workers that know none."""

from fiamme.bus.ledger.transaction import Transaction

TENANT_MARK = "\t"
"""Joins an effect's key and its tenant. Neither can hold it, since both are printable."""


def effect_key(key: str, tenant: str | None) -> str:
    return key + TENANT_MARK + tenant if tenant else key


def split_effect_key(stored: str) -> tuple[str, str | None]:
    key, _, tenant = stored.partition(TENANT_MARK)
    return key, tenant or None


def shut_out_first_release(tx: Transaction) -> bool:
    """Whether no worker of 0.1.0 can use this ledger any more.

    None can start on this schema, and one whose lease has lapsed is now barred from renewing it.
    """
    tx.run("bar_first_release")
    return not tx.value("first_release_workers")
