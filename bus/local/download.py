"""The two sources of a nats-server. Each works in a scratch folder and returns the binary."""

import hashlib
import http.client
import os
import platform
import shutil
import subprocess
import tarfile
import urllib.request
from pathlib import Path

from fiamme.protocols.errors import BrokerError

RELEASES = "https://github.com/nats-io/nats-server/releases/download"
RELEASE = "v2.15.1"
LARGEST_DOWNLOAD = 100 * 2**20
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm7", "i686": "386"}


def from_apt(scratch: Path) -> Path:
    """Unpack the system's package. This needs no root and installs nothing."""
    if not (shutil.which("apt-get") and shutil.which("dpkg-deb")):
        raise BrokerError("this system has no apt")
    try:
        _run(scratch, "apt-get", "-qq", "download", "nats-server")
    except BrokerError:
        # The system's package lists are empty or stale, and only root may refresh them.
        apt = ("apt-get", "-qq", "-c", _private_apt_settings(scratch))
        _run(scratch, *apt, "update", check=False)  # an unrelated source may be broken
        _run(scratch, *apt, "download", "nats-server")
    for package in scratch.glob("*.deb"):
        _run(scratch, "dpkg-deb", "-x", package, "unpacked")
    for binary in scratch.glob("unpacked/**/*bin/nats-server"):
        if not binary.is_symlink():
            return binary
    raise BrokerError("it holds no nats-server")


def from_release(scratch: Path) -> Path:
    """Download the makers' build, and check it against their published checksums."""
    folder = f"{os.environ.get('FIAMME_NATS_MIRROR', RELEASES).rstrip('/')}/{RELEASE}"
    name = f"{release_name()}.tar.gz"
    lines = _get(f"{folder}/SHA256SUMS").decode(errors="replace").splitlines()
    sums = {row[1].lstrip("*"): row[0] for row in map(str.split, lines) if len(row) == 2}
    if name not in sums:
        raise BrokerError(f"SHA256SUMS does not list {name}")
    content = _get(f"{folder}/{name}")
    if hashlib.sha256(content).hexdigest() != sums[name].lower():
        raise BrokerError(f"{name} does not match its published checksum")

    (scratch / name).write_bytes(content)
    binary = scratch / "nats-server"
    try:
        with tarfile.open(scratch / name) as archive:
            member = archive.extractfile(f"{release_name()}/nats-server")
            binary.write_bytes(member.read() if member else b"")
    except (tarfile.TarError, KeyError, EOFError):
        raise BrokerError(f"{name} holds no nats-server") from None
    binary.chmod(0o755)
    return binary


def release_name() -> str:
    system, machine = platform.system().lower(), platform.machine().lower()
    return f"nats-server-{RELEASE}-{system}-{ARCHITECTURES.get(machine, machine)}"


def _private_apt_settings(scratch: Path) -> Path:
    for folder in ("lists/partial", "cache/archives/partial"):
        (scratch / folder).mkdir(parents=True)
    settings = scratch / "apt.conf"
    # The system's update hooks would act on the system's own cache.
    settings.write_text(
        f'Dir::State::lists "{scratch}/lists";\n'
        f'Dir::Cache "{scratch}/cache";\n'
        'Acquire::Languages "none";\n'
        "#clear APT::Update::Pre-Invoke;\n"
        "#clear APT::Update::Post-Invoke;\n"
        "#clear APT::Update::Post-Invoke-Success;\n"
    )
    return settings


def _run(folder: Path, *command: str | Path, check: bool = True) -> None:
    try:
        done = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=300
        )
    except subprocess.TimeoutExpired:
        raise BrokerError(f"{command[0]} did not finish in 5 minutes") from None
    if check and done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise BrokerError(last_line or f"{command[0]} failed")


def _get(url: str) -> bytes:
    name = url.rpartition("/")[2]  # a mirror's address may hold a password
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            content: bytes = response.read(LARGEST_DOWNLOAD + 1)
    except (ValueError, http.client.InvalidURL):
        raise BrokerError("FIAMME_NATS_MIRROR is not a plain http or https address") from None
    except (OSError, http.client.HTTPException) as error:
        raise BrokerError(f"could not download {name}: {error}") from None
    if len(content) > LARGEST_DOWNLOAD:
        raise BrokerError(f"{name} is larger than {LARGEST_DOWNLOAD >> 20} MiB")
    return content
