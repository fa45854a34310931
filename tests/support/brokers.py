"""Real nats-server processes on loopback."""

import json
import shutil
import socket
import subprocess
import urllib.request
from pathlib import Path

from fiamme.bus.local.binary import find_server, server_version

from .ports import free_port
from .waiting import wait_until

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class NatsServer:
    """One server with JetStream. Its port and its store survive restarts.

    `config` is added to its configuration file, and `jetstream` to that file's JetStream block.
    With `jetstream=None` it has no JetStream. `version` is a tuple, such as (2, 10, 27).
    `sync_always` has no effect on 2.9, which lacks the setting.
    """

    def __init__(self, folder, *, config="", jetstream="", binary=None, sync_always=False):
        self.folder = Path(folder).absolute()
        self.config, self.jetstream = config, jetstream
        self.binary = Path(binary) if binary else find_server()
        self.version = server_version(self.binary)
        self.sync_always = sync_always and self.version >= (2, 10)
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self.log = self.folder / "nats.log"
        self._process = None

    @property
    def pid(self):
        """None unless it is running."""
        return self._process.pid if self._process and self._process.poll() is None else None

    def start(self):
        if self.pid:
            return self
        self.folder.mkdir(parents=True, exist_ok=True)
        sync = "sync_interval: always" if self.sync_always else ""
        block = f'jetstream {{\n  store_dir: "store"\n  {sync}\n  {self.jetstream}\n}}'
        (self.folder / "nats.conf").write_text(
            f'listen: "127.0.0.1:{self.port}"\n'
            f"{'' if self.jetstream is None else block}\n{self.config}\n"
        )
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                [self.binary, "-c", "nats.conf"],
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            wait_until(self._listens, timeout=60)
        except BaseException:
            self.kill()
            raise
        return self

    def stop(self):
        if self.pid:
            self._process.terminate()
            try:
                self._process.wait(10)
            except subprocess.TimeoutExpired:
                self.kill()

    def kill(self):
        if self.pid:
            self._process.kill()
            self._process.wait()

    def restart(self):
        """Stop cleanly, unless it is already down, and start."""
        self.stop()
        return self.start()

    def restart_empty(self):
        self.kill()
        shutil.rmtree(self.folder / "store")
        return self.start()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def _listens(self):
        if not self.pid:
            raise RuntimeError(f"nats-server exited:\n{self.log.read_text()[-2000:]}")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class NatsCluster:
    """Servers named n0, n1, ... after their place in `servers`. Options go to each of them."""

    def __init__(self, folder, size=3, *, config="", **options):
        route_ports = [free_port() for _ in range(size)]
        self._monitor_ports = [free_port() for _ in range(size)]
        routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in route_ports)
        # no_advertise: a client that is given a proxy's address must not learn a way round it.
        self.servers = [
            NatsServer(
                Path(folder) / f"n{n}",
                config=f"""
                    server_name: n{n}
                    http: "127.0.0.1:{self._monitor_ports[n]}"
                    cluster {{
                      name: test
                      listen: "127.0.0.1:{route_ports[n]}"
                      routes: [{routes}]
                      no_advertise: true
                    }}
                    {config}
                """,
                **options,
            )
            for n in range(size)
        ]
        self.urls = [server.url for server in self.servers]

    def start(self):
        """Start whichever servers are down, and wait until JetStream can place a stream."""
        try:
            if not any((server.folder / "store").exists() for server in self.servers):
                self._form()
            self._start_all(timeout=60)
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self):
        for server in self.servers:
            server.stop()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def _start_all(self, timeout):
        for server in self.servers:
            server.start()
        wait_until(self._has_leader, timeout)

    def _form(self):
        # Now and then two new 2.10 servers elect a leader and never admit the third.
        for _ in range(4):
            try:
                return self._start_all(timeout=10)
            except AssertionError:
                for server in self.servers:
                    server.kill()
                    shutil.rmtree(server.folder / "store", ignore_errors=True)

    def _has_leader(self):
        views = {}
        for n, port in enumerate(self._monitor_ports):
            try:
                with _direct.open(f"http://127.0.0.1:{port}/jsz", timeout=5) as response:
                    views[f"n{n}"] = json.load(response).get("meta_cluster", {})
            except OSError:
                return False
        leader, *rivals = {view.get("leader") for view in views.values()}
        if rivals or leader not in views:
            return False
        peers = views[leader].get("replicas") or []
        return sum(peer["current"] and peer["name"] in views for peer in peers) == len(views) - 1
