import pytest


@pytest.fixture
def project(nats, namespace, tmp_path):
    """A settings file in the working folder, which a Bus and the commands both find."""
    file = tmp_path / "fiamme.toml"
    file.write_text(f'url = "{nats.url}"\nnamespace = "{namespace}"\nledger = "old.db"\n')
    return file
