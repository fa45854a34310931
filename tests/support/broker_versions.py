"""Run the tests that use a broker on other versions of nats-server than `./dev test` uses.

The servers are kept in Fiamme's cache folder. Options that are not listed here go to pytest.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from fiamme import BrokerError
from fiamme.bus.local import download
from fiamme.bus.local.binary import cache_folder, find_server, server_version

RELEASES = ("v2.9.25", "v2.10.29", "v2.11.8", "v2.12.1", "v2.14.10", download.RELEASE)
DEBIAN_SUITES = ("bookworm", "trixie", "sid")
DEBIAN_KEYS = "/usr/share/keyrings/debian-archive-keyring.gpg"
REPEATED_TESTS = "broker and not once_only and not postgres"
SLOW_IMPORTS = "--ignore=tests/facade/integrations"


def from_makers(release, scratch):
    with patch.object(download, "RELEASE", release):
        return download.from_release(scratch)


def from_debian(suite, scratch):
    """Unpack that suite's package, with an apt that sees nothing of the system's own state."""
    (scratch / "lists" / "partial").mkdir(parents=True)
    (scratch / "sources.list").write_text(
        f"deb [signed-by={DEBIAN_KEYS}] {debian_mirror()} {suite} main\n"
    )
    (scratch / "apt.conf").write_text(
        f'Dir::Etc {{ SourceList "{scratch}/sources.list"; SourceParts "/dev/null"; }};\n'
        f'Dir::State {{ lists "{scratch}/lists"; status "/dev/null"; }};\n'
        f'Dir::Cache "{scratch}";\n'
        'Acquire::Languages "none";\n'
        "#clear APT::Update;\n"
    )
    for action in (["update"], ["download", "nats-server"]):
        run("apt-get", "-qq", "-c", "apt.conf", *action, cwd=scratch)
    run("dpkg-deb", "-x", *scratch.glob("*.deb"), "package", cwd=scratch)
    return next(scratch.glob("package/**/*bin/nats-server")).resolve()


def debian_mirror():
    """The address from which this system gets its own release's packages."""
    if os.path.exists(DEBIAN_KEYS):
        release = f"Release: {platform.freedesktop_os_release().get('VERSION_CODENAME')}"
        listing = ("indextargets", "--no-release-info", "--format", "$(REPO_URI)", release)
        for address in run("apt-get", *listing).split():
            if address.endswith("/debian/"):
                return address
    raise BrokerError("this system has no Debian package source; leave out --debian")


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise BrokerError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


def cached(name, fetch):
    server = cache_folder() / "brokers" / name / "nats-server"
    if not server.exists():
        print(f"brokers: fetching {name}", flush=True)
        server.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=server.parent) as scratch:
            shutil.move(fetch(name, Path(scratch)), server)
    return server


def main():
    parser = argparse.ArgumentParser("./dev brokers", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--debian",
        action="store_true",
        help=f"use Debian's builds from {', '.join(DEBIAN_SUITES)}, "
        f"and not the makers' {', '.join(RELEASES)}",
    )
    options, for_pytest = parser.parse_known_args()
    names, fetch = (DEBIAN_SUITES, from_debian) if options.debian else (RELEASES, from_makers)
    usual, results = server_version(find_server()), {}
    for name in names:
        try:
            server = cached(name, fetch)
            version = server_version(server)
        except BrokerError as error:
            results[name] = f"FAILED: no server: {error}"
            continue
        label = ".".join(map(str, version))
        if version == usual:
            results[label] = "left to ./dev test"
            continue
        print(f"brokers: testing on {label}", flush=True)
        pytest = ["pytest", "-m", REPEATED_TESTS, SLOW_IMPORTS, *for_pytest]
        status = subprocess.call(pytest, env={**os.environ, "FIAMME_NATS_SERVER": str(server)})
        results[label] = "FAILED" if status else "passed"
    for label, result in results.items():
        print(f"brokers: {label} {result}")
    return any(result.startswith("FAILED") for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
