"""A TCP relay on loopback that adds a delay to each round trip. It runs as a process of its own.

Usage: python -m benchmarks.link TARGET_PORT SECONDS. It prints its port, and ends with its stdin.
"""

import asyncio
import contextlib
import selectors
import sys


async def forward(source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay: float) -> None:
    """Reading goes on while earlier chunks wait, so the delay does not limit the bandwidth."""
    loop = asyncio.get_running_loop()

    def write(chunk: bytes) -> None:
        if not sink.is_closing():
            sink.write(chunk)

    with contextlib.suppress(ConnectionError):
        while chunk := await source.read(2**18):
            loop.call_later(delay, write, chunk)
    loop.call_later(delay, sink.close)


async def main(target_port: int, delay: float) -> None:
    async def connect(requests: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        replies, server = await asyncio.open_connection("127.0.0.1", target_port)
        await asyncio.gather(forward(requests, server, delay), forward(replies, client, 0))

    listener = await asyncio.start_server(connect, "127.0.0.1", 0)
    print(listener.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    # epoll rounds each wait up to a whole millisecond, and select does not.
    loop = asyncio.SelectorEventLoop(selectors.SelectSelector())
    loop.run_until_complete(main(int(sys.argv[1]), float(sys.argv[2])))
