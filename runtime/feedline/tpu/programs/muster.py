"""Holds a pod back until its peers' names resolve, its data service answers, and all pods have got as far.

Names alone would not do. A host that ends early loses its name, and a slower one would wait for it for ever.
"""

from __future__ import annotations

import argparse
import asyncio
import resource
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial

GO = b"go\n"
PATIENCE = 5.0


async def until(what: str, attempt: Callable[[], Awaitable[object]]) -> None:
    pause, reported = 0.1, None
    while True:
        try:
            await attempt()
            return
        except (OSError, asyncio.TimeoutError) as error:  # noqa: UP041 - two classes before Python 3.11
            if type(error) is not reported:
                reported = type(error)
                print(f"waiting for {what}: {error!r}", flush=True)
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, 2.0)


async def connect(address: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    host, _, port = address.rpartition(":")
    return await asyncio.wait_for(asyncio.open_connection(host, int(port)), PATIENCE)


async def knock(address: str) -> None:
    _, writer = await connect(address)
    writer.close()


async def report(leader: str, gang: str, name: str) -> None:
    reader, writer = await connect(leader)
    with closing(writer):
        # The wait may last hours, which an idle connection would not survive everywhere.
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        writer.write(f"{gang} {name}\n".encode())
        if await reader.read(len(GO)) != GO:
            raise ConnectionError("it hung up")


async def call_the_roll(interface: str | None, port: int, gang: str, others: int) -> None:
    present: dict[bytes, asyncio.StreamWriter] = {}
    complete = asyncio.Event()

    async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, ValueError, asyncio.TimeoutError):
            theirs, name = (await asyncio.wait_for(reader.readline(), PATIENCE)).split()
            # A stale DNS answer can bring a pod of another job here.
            if theirs == gang.encode():
                present[name] = writer
                print(f"{len(present) + 1} of {others + 1} pods are here", flush=True)
                if len(present) == others:
                    complete.set()
                return
        writer.close()

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    server = await asyncio.start_server(greet, interface, port, backlog=4096)
    await complete.wait()
    server.close()  # first, since the framework is about to use this port
    for writer in present.values():
        writer.write(GO)
        writer.close()


async def muster(options: argparse.Namespace) -> None:
    loop = asyncio.get_running_loop()
    if options.service:
        await until(f"the data service at {options.service}", partial(knock, options.service))
    if options.pods == 1:
        return
    for index in range(options.peers):
        peer = options.peer.format(index)
        await until(f"the name {peer}", partial(loop.getaddrinfo, peer, None))
    leader, _, port = options.leader.rpartition(":")
    if options.name == leader:
        await call_the_roll(options.interface, int(port), options.gang, options.pods - 1)
    else:
        await until(options.leader, partial(report, options.leader, options.gang, options.name))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--service", help="the data service's HOST:PORT")
    parser.add_argument("--pods", type=int, default=1, help="how many pods start together")
    parser.add_argument("--gang", help="a word that only they share")
    parser.add_argument("--name", help="this pod's name")
    parser.add_argument("--leader", help="NAME:PORT of the pod that counts them")
    parser.add_argument("--interface", help="where the leader listens, if not everywhere")
    parser.add_argument("--peer", help="the names to resolve, with {} for a number from 0")
    parser.add_argument("--peers", type=int, default=0, help="how many such names there are")
    # A container's first process gets only the signals that it handles.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    asyncio.run(muster(parser.parse_args()))


if __name__ == "__main__":
    main()
