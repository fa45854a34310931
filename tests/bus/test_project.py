import logging
import os
from pathlib import Path

import pytest

from fiamme.bus.config import Project, load_project
from fiamme.protocols.errors import SettingsError
from fiamme.protocols.settings.model import Settings


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """The working folder is root/sub."""
    for name in [name for name in os.environ if name.startswith("FIAMME_")]:
        monkeypatch.delenv(name)
    root = tmp_path / "project"
    (root / "sub").mkdir(parents=True)
    monkeypatch.chdir(root / "sub")
    monkeypatch.setenv("HOME", str(root / "home"))
    return root


def test_with_no_file_the_nearest_state_folder_is_used_and_nothing_is_created(root):
    (root / ".fiamme").mkdir()
    assert load_project() == Project(Settings(), None, root / ".fiamme", False)
    assert load_project(config={}) == Project(Settings(), None, root / ".fiamme", True)
    assert os.listdir() == os.listdir(root / ".fiamme") == []


def test_state_and_paths_are_beside_the_nearest_file(root):
    (root / "sub" / ".fiamme").mkdir()
    (root / "fiamme.toml").write_text(
        'ledger = "data/l.db"\nbroker.tls_ca = "~/ca.pem"\ndrift.model = "./model"'
    )
    project = load_project()
    assert (project.file, project.state) == (root / "fiamme.toml", root / ".fiamme")
    assert project.has_rules
    assert project.settings.ledger == str(root / "data/l.db")
    assert project.settings.broker.tls_ca == str(root / "home/ca.pem")
    assert project.settings.drift.model == str(root / "model")
    assert load_project(config={"drift": {"model": "org/name"}}).settings.drift.model == "org/name"


def test_arguments_then_environment_then_file(root, monkeypatch):
    def chosen(**arguments):
        settings = load_project(**arguments).settings
        return settings.urls, Path(settings.ledger).relative_to(root).as_posix()

    (root / "fiamme.toml").write_text('url = "file:1"\nledger = "file.db"')
    monkeypatch.setenv("FIAMME_URL", "")
    monkeypatch.setenv("FIAMME_CONFIG", " ")
    assert chosen() == (("nats://file:1",), "file.db")
    monkeypatch.setenv("FIAMME_URL", "a:1,b:2")
    monkeypatch.setenv("FIAMME_LEDGER", "env.db")
    assert chosen() == (("nats://a:1", "nats://b:2"), "sub/env.db")
    assert chosen(config={"url": "map:1"}) == (("nats://map:1",), "sub/env.db")
    assert chosen(url=["arg:1"], ledger=Path("arg.db")) == (("nats://arg:1",), "sub/arg.db")


def test_a_named_file_must_exist(root, monkeypatch):
    (root / "other.toml").write_text('namespace = "other"')
    monkeypatch.setenv("FIAMME_CONFIG", "../other.toml")
    assert load_project().settings.namespace == "other"
    with pytest.raises(SettingsError, match=r"missing\.toml: No such file"):
        load_project(config="missing.toml")


def test_secrets_from_the_environment(root, monkeypatch):
    (root / "fiamme.toml").write_text('[broker]\nuser = "ann"\npassword = "old"')
    monkeypatch.setenv("FIAMME_PASSWORD", "s3cret")
    monkeypatch.setenv("FIAMME_CREDS_FILE", "ann.creds")
    monkeypatch.setenv("FIAMME_FETCH_BROKER", "0")
    project = load_project(url="nats://s3cret@host")
    broker = project.settings.broker
    assert (broker.user, broker.password, broker.fetch) == ("ann", "s3cret", False)
    assert broker.creds_file == str(root / "sub/ann.creds")
    assert "s3cret" not in repr(project)


def test_ledger_addresses(root):
    for given, ledger in [
        ("sqlite:///l.db", root / "sub/l.db"),
        (f"sqlite:///{root}/l.db", root / "l.db"),
        ("~/l.db", root / "home/l.db"),
        ("postgres://ann@host/db", "postgres://ann@host/db"),
    ]:
        assert load_project(ledger=given).settings.ledger == str(ledger)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("FIAMME_URL", "ws://host"),
        ("FIAMME_URL", "host:99999"),
        ("FIAMME_URL", "nats://"),
        ("FIAMME_LEDGER", "sqlite:///:memory:"),
        ("FIAMME_LEDGER", "sqlite://l.db"),
        ("FIAMME_FETCH_BROKER", "maybe"),
    ],
)
def test_a_bad_variable_is_named(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(SettingsError, match=f"^{name} "):
        load_project()


def test_the_state_folder_is_private_ignored_and_announced_once(root, caplog):
    (root / "fiamme.toml").touch()
    project = load_project()
    with caplog.at_level(logging.INFO, "fiamme.state"):
        assert project.ensure_state() == project.ensure_state() == root / ".fiamme"
    assert caplog.messages == [f"created state folder {project.state}"]
    assert project.state.stat().st_mode & 0o777 == 0o700
    assert (project.state / ".gitignore").read_text() == "*\n"


def test_a_file_in_the_way_of_the_state_folder(root):
    (root / "fiamme.toml").touch()
    (root / ".fiamme").touch()
    with pytest.raises(SettingsError, match="cannot create the state folder"):
        load_project().ensure_state()
