"""A TCP proxy on loopback that fails on request."""

import contextlib
import socket
import struct
import threading
import time

from .ports import free_port

POLL = 0.05


class Proxy:
    """Forwards `port` to `target_port` from the moment it is made, until `close()`."""

    def __init__(self, target_port, delay=0):
        self.target_port, self.delay = target_port, delay
        self.port = free_port()
        self.replies_dropped = 0
        self._guard = threading.Lock()
        self._flowing = threading.Event()
        self._links = set()
        self._marker = None
        self._dropped = None
        self._listening = None
        self.heal()

    def cut(self):
        """Reset every connection, and refuse new ones."""
        if self._listening:
            listener, thread, stop = self._listening
            self._listening = None
            stop.set()
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
            thread.join()
        with self._guard:
            links = list(self._links)
        for link in links:
            link.reset()

    def blackhole(self):
        """Keep connections open but pass nothing. As in TCP, held bytes arrive after `heal`."""
        self._flowing.clear()

    def heal(self):
        self._flowing.set()
        if not self._listening:
            listener, stop = socket.create_server(("127.0.0.1", self.port)), threading.Event()
            self._listening = listener, _spawn(self._accept, listener, stop), stop

    def drop_reply_to(self, marker):
        """Forward the next client chunk that holds `marker`, swallow the reply, and reset that
        connection. Returns a `threading.Event` that is set when this has happened."""
        with self._guard:
            self._marker, self._dropped = marker, threading.Event()
            return self._dropped

    def close(self):
        self.cut()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _accept(self, listener, stop):
        with listener:
            listener.settimeout(POLL)
            while not stop.is_set():
                try:
                    client, _ = listener.accept()
                except OSError:
                    continue
                try:
                    server = socket.create_connection(("127.0.0.1", self.target_port))
                except OSError:
                    client.close()
                    continue
                link = _Link(client, server)
                with self._guard:
                    self._links.add(link)
                _spawn(self._serve, link)

    def _serve(self, link):
        with link.client, link.server:
            replies = _spawn(self._pump, link, link.server, link.client)
            self._pump(link, link.client, link.server)
            replies.join()
        with self._guard:
            self._links.discard(link)
        link.closed.set()
        if link.swallowed:
            self.replies_dropped += 1
            link.doomed.set()

    def _pump(self, link, source, sink):
        try:
            while True:
                chunk = source.recv(2**16)
                while not (link.broken or self._flowing.wait(POLL)):
                    pass
                if link.broken:
                    return
                if not chunk:
                    sink.shutdown(socket.SHUT_WR)
                    return
                if source is link.client:
                    self._look_for_marker(link, chunk)
                    time.sleep(self.delay)
                elif link.doomed:
                    link.swallowed = True
                    break
                sink.sendall(chunk)
        except OSError:
            pass
        link.break_off()

    def _look_for_marker(self, link, chunk):
        with self._guard:
            if self._marker is not None and self._marker in chunk:
                self._marker, link.doomed = None, self._dropped


class _Link:
    def __init__(self, client, server):
        self.client, self.server = client, server
        self.broken = self.swallowed = False
        self.doomed = None
        self.closed = threading.Event()
        for end in (client, server):
            end.setblocking(True)
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def break_off(self, how=socket.SHUT_RD):
        """Wake both pumps. With no time to linger, closing then sends a reset."""
        self.broken = True
        for end in (self.client, self.server):
            with contextlib.suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                end.shutdown(how)

    def reset(self):
        self.break_off()
        if not self.closed.wait(4 * POLL):  # a pump is stuck sending to a peer that does not read
            self.break_off(socket.SHUT_RDWR)
            self.closed.wait()


def _spawn(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
