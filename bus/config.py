"""Find a project's settings and state folder. Arguments override variables, then the file."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from fiamme.protocols.errors import SettingsError, UsageError
from fiamme.protocols.settings.addresses import broker_urls, is_postgres, ledger_address
from fiamme.protocols.settings.file import parse_settings, settings_from
from fiamme.protocols.settings.model import Settings
from fiamme.protocols.settings.toml_text import MAX_FILE_BYTES
from fiamme.protocols.settings.values import read_value

SETTINGS_FILE = "fiamme.toml"
STATE_FOLDER = ".fiamme"

_BROKER_SECRETS = ("token", "user", "password")
_BROKER_FILES = ("creds_file", "nkey_file", "tls_ca", "tls_cert", "tls_key")

log = logging.getLogger("fiamme.state")


class Project(Struct, frozen=True):
    """A project's settings, and where its files are."""

    settings: Settings
    file: Path | None
    state: Path
    has_rules: bool
    """The settings came from a file or a mapping, so they may change the broker's rules."""

    def ensure_state(self) -> Path:
        """Create the state folder if it is missing. Only its owner can read it; git ignores it."""
        try:
            try:
                self.state.mkdir(mode=0o700, parents=True)
                log.info("created state folder %s", self.state)
            except FileExistsError:
                if not self.state.is_dir():
                    raise
            ignore = self.state / ".gitignore"
            if not ignore.exists() and os.access(self.state, os.W_OK):
                ignore.write_text("*\n")
        except OSError as error:
            raise SettingsError(
                f"cannot create the state folder {self.state}: {error.strerror}; make room for it, "
                f"or set FIAMME_CONFIG to a {SETTINGS_FILE} in a folder that you can write to"
            ) from None
        return self.state


def load_project(
    url: str | Sequence[str] | None = None,
    ledger: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
) -> Project:
    """Load the settings, creating no files. A `config` mapping overrides the environment."""
    here = _working_folder()
    try:
        if isinstance(config, Mapping):
            file = None
            settings = _with_environment(settings_from(config, "config"), keep=config)
        else:
            file = _settings_file(config, here)
            settings = _with_environment(_read(file) if file else Settings(), keep={})
        if url and (urls := broker_urls(url, "url")):
            settings = structs.replace(settings, urls=urls)
        if ledger:
            settings = structs.replace(settings, ledger=ledger_address(ledger, "ledger"))
    except UsageError as error:
        raise SettingsError(str(error)) from None
    state = file.parent / STATE_FOLDER if file else _nearest_state(here)
    has_rules = file is not None or isinstance(config, Mapping)
    return Project(_with_paths_from(here, settings), file, state, has_rules)


def _working_folder() -> Path:
    try:
        return Path.cwd()
    except OSError:
        raise SettingsError("the working folder is gone; change to one that exists") from None


def _variable(name: str) -> str | None:
    value = os.environ.get(name, "")
    return value if value.strip() else None


def _settings_file(config: object, here: Path) -> Path | None:
    named = _variable("FIAMME_CONFIG") if config is None or config == "" else config
    if named is None:
        files = (folder / SETTINGS_FILE for folder in (here, *here.parents))
        return next(filter(os.path.lexists, files), None)
    if not isinstance(named, str | os.PathLike):
        raise UsageError(f"config is a path or a mapping, not {type(named).__name__}")
    path = Path(_absolute(os.fsdecode(named), here))
    return path / SETTINGS_FILE if os.path.isdir(path) else path


def _nearest_state(here: Path) -> Path:
    folders = (folder / STATE_FOLDER for folder in (here, *here.parents))
    return next(filter(os.path.isdir, folders), here / STATE_FOLDER)


def _read(file: Path) -> Settings:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SettingsError(
            f"cannot read the settings file {file}: {error.strerror}; check its path and its owner"
        ) from None
    return _with_paths_from(file.parent, parse_settings(data, str(file)))


def _with_environment(settings: Settings, keep: Mapping[str, Any]) -> Settings:
    changes: dict[str, Any] = {}
    if (url := _variable("FIAMME_URL")) and not keep.get("url"):
        changes["urls"] = broker_urls(url, "FIAMME_URL")
    if (ledger := _variable("FIAMME_LEDGER")) and not keep.get("ledger"):
        changes["ledger"] = ledger_address(ledger, "FIAMME_LEDGER")
    broker: dict[str, Any] = {
        key: value
        for key in (*_BROKER_SECRETS, *_BROKER_FILES)
        if (value := _variable(f"FIAMME_{key.upper()}")) and not (keep.get("broker") or {}).get(key)
    }
    if fetch := _variable("FIAMME_FETCH_BROKER"):
        allowed = read_value("FIAMME_FETCH_BROKER", fetch, bool, numbers_are_seconds=False)
        broker["fetch"] = allowed and settings.broker.fetch
    return structs.replace(settings, broker=structs.replace(settings.broker, **broker), **changes)


def _with_paths_from(folder: Path, settings: Settings) -> Settings:
    ledger, model = settings.ledger, settings.drift.model
    if ledger and not is_postgres(ledger):
        ledger = _absolute(ledger, folder)
    if model and model.startswith((".", "~")):  # anything else may be a model's public name
        model = _absolute(model, folder)
    files = {
        key: _absolute(path, folder)
        for key in _BROKER_FILES
        if (path := getattr(settings.broker, key))
    }
    return structs.replace(
        settings,
        ledger=ledger,
        drift=structs.replace(settings.drift, model=model),
        broker=structs.replace(settings.broker, **files),
    )


def _absolute(path: str, folder: Path) -> str:
    return os.path.normpath(folder / os.path.expanduser(path))
