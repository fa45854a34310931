"""Where the server's binary comes from. Both sources are served from this test's own folders."""

import functools
import hashlib
import io
import os
import shutil
import subprocess
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fiamme.bus.local import binary, download
from fiamme.bus.local.binary import find_server, server_version
from fiamme.protocols.errors import BrokerError

ARCHIVE = f"{download.release_name()}.tar.gz"
REAL_PATH = os.environ["PATH"]


def stand_in(version):
    return f"#!/bin/sh\necho 'nats-server: v{version}'\n".encode()


def install(folder, version):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "nats-server").write_bytes(stand_in(version))
    (folder / "nats-server").chmod(0o755)
    return folder / "nats-server"


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    monkeypatch.delenv("FIAMME_NATS_SERVER", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(binary, "SYSTEM_FOLDER", str(tmp_path / "sbin"))


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A web server that stands in for the makers' releases. It records what it is asked for."""

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            server.asked.append(self.path.rpartition("/")[2])

    handler = functools.partial(Handler, directory=tmp_path / "site")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.release = tmp_path / "site" / download.RELEASE
        server.release.mkdir(parents=True)
        with tarfile.open(server.release / ARCHIVE, "w:gz") as archive:
            member = tarfile.TarInfo(f"{download.release_name()}/nats-server")
            member.size = len(stand_in("2.15.1"))
            archive.addfile(member, io.BytesIO(stand_in("2.15.1")))
        publish_checksum(server.release)
        monkeypatch.setenv("FIAMME_NATS_MIRROR", server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def publish_checksum(release):
    digest = hashlib.sha256((release / ARCHIVE).read_bytes()).hexdigest()
    (release / "SHA256SUMS").write_text(f"{'0' * 64}  other.zip\n{digest}  {ARCHIVE}\n")


def test_the_order_of_the_search(tmp_path, monkeypatch):
    for folder in ("cache/fiamme", "sbin", "bin"):
        expected = install(tmp_path / folder, "2.9.0")
        assert find_server(fetch=False) == expected
    monkeypatch.setenv("FIAMME_NATS_SERVER", "chosen/nats-server")
    expected = install(tmp_path / "chosen", "2.10.1-beta")
    assert find_server(fetch=False) == expected


def test_an_old_server_is_passed_over(tmp_path):
    install(tmp_path / "bin", "2.8.4")
    with pytest.raises(BrokerError, match=r"2\.8\.4, which is too old"):
        find_server(fetch=False)
    newer = install(tmp_path / "sbin", "2.11.0")
    assert find_server(fetch=False) == newer


@pytest.mark.parametrize(
    ("chosen", "reason"),
    [("old/nats-server", "too old"), ("missing", "cannot be run"), ("/bin/echo", "not a nats")],
)
def test_a_chosen_server_that_will_not_do_is_not_replaced(tmp_path, monkeypatch, chosen, reason):
    install(tmp_path / "old", "2.8.4")
    install(tmp_path / "bin", "2.10.0")
    monkeypatch.setenv("FIAMME_NATS_SERVER", chosen)
    with pytest.raises(BrokerError, match=f"FIAMME_NATS_SERVER: .*{reason}"):
        find_server()


def test_fetching_can_be_forbidden(site):
    with pytest.raises(BrokerError, match=r"fetch = false.*apt install nats-server"):
        find_server(fetch=False)
    assert site.asked == []


def test_the_release_is_fetched_once_and_announced(site, tmp_path, caplog):
    with ThreadPoolExecutor(3) as pool:
        (found,) = set(pool.map(lambda _: find_server(), range(3)))
    assert found == tmp_path / "cache/fiamme/nats-server"
    assert server_version(found) == (2, 15, 1)
    assert site.asked == ["SHA256SUMS", ARCHIVE]
    assert {(line.name, line.levelname) for line in caplog.records} == {("fiamme.state", "WARNING")}
    assert str(found.parent) in caplog.text


@pytest.mark.parametrize(
    ("file", "content", "reason"),
    [
        (ARCHIVE, b"altered", "does not match its published checksum"),
        (ARCHIVE, None, "could not download .*404"),
        ("SHA256SUMS", b"<html>Sign in</html>", "does not list"),
        ("SHA256SUMS", None, "could not download SHA256SUMS"),
    ],
)
def test_a_bad_release_leaves_nothing_in_the_cache(site, tmp_path, file, content, reason):
    (site.release / file).unlink()
    if content:
        (site.release / file).write_bytes(content)
    with pytest.raises(BrokerError, match=f"{reason}.*install nats-server"):
        find_server()
    assert os.listdir(tmp_path / "cache/fiamme") == ["fetch.lock"]


def test_an_archive_without_the_server_is_refused(site):
    tarfile.open(site.release / ARCHIVE, "w:gz").close()
    publish_checksum(site.release)
    with pytest.raises(BrokerError, match="holds no nats-server"):
        find_server()


@pytest.mark.skipif(not shutil.which("apt-get"), reason="this system has no apt")
@pytest.mark.parametrize(("packaged", "fetched"), [("2.9.10", (2, 9, 10)), ("2.7.0", (2, 15, 1))])
def test_apt_with_empty_lists_comes_first(site, tmp_path, monkeypatch, packaged, fetched):
    monkeypatch.setenv("PATH", apt_tools(tmp_path / "bin"))
    install(tmp_path / "package/usr/sbin", packaged)
    control = (
        f"Package: nats-server\nVersion: {packaged}\nArchitecture: all\n"
        "Maintainer: Nobody <nobody@example.invalid>\nDescription: a stand-in\n"
    )
    (tmp_path / "package/DEBIAN").mkdir()
    (tmp_path / "package/DEBIAN").chmod(0o755)
    (tmp_path / "package/DEBIAN/control").write_text(control)
    subprocess.run(["dpkg-deb", "--build", "package", "site/nats.deb"], check=True)
    package = (tmp_path / "site/nats.deb").read_bytes()
    (tmp_path / "site/Packages").write_text(
        f"{control}Filename: nats.deb\nSize: {len(package)}\n"
        f"SHA256: {hashlib.sha256(package).hexdigest()}\n"
    )
    system = tmp_path / "system"
    for folder in ("etc/apt", "var/lib/apt/lists", "var/cache/apt"):
        (system / folder).mkdir(parents=True)
    (system / "etc/apt/sources.list").write_text(f"deb [trusted=yes] {site.url} ./\n")
    (system / "apt.conf").write_text(f'Dir "{system}";\nDir::State::status "/dev/null";\n')
    monkeypatch.setenv("APT_CONFIG", str(system / "apt.conf"))

    assert server_version(find_server()) == fetched
    assert "nats.deb" in site.asked
    assert os.listdir(system / "var/lib/apt/lists") == []


def apt_tools(folder):
    """A PATH with what apt needs, and no nats-server that the machine may have."""
    folder.mkdir()
    for tool in ("apt-get", "dpkg", "dpkg-deb", "tar", "rm"):
        (folder / tool).symlink_to(shutil.which(tool, path=REAL_PATH))
    return str(folder)
