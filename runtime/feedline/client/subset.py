"""Which of a service's processes one reader talks to."""

import hashlib
from collections.abc import Iterable

from feedline.client.link import Endpoint
from feedline.wire import control_pb2 as control
from feedline.wire.address import Address
from feedline.wire.frames import MAX_CONNECTIONS


def choose_endpoints(
    workers: Iterable[control.WorkerAddress], reader_id: str, dispatcher_host: str
) -> list[Endpoint]:
    """At most MAX_CONNECTIONS, over as many workers as possible.

    The choice is by a hash of reader and worker, so that readers spread evenly, and a worker that comes or
    goes disturbs few other connections.
    """
    ranked = []
    for worker in workers:
        score = int.from_bytes(hashlib.blake2b(f"{reader_id}/{worker.id}".encode(), digest_size=8).digest())
        address = Address(worker.host or dispatcher_host, worker.data_port)
        for turn in range(min(worker.processes, MAX_CONNECTIONS)):
            ranked.append((turn, score, Endpoint(worker.id, address, (score + turn) % worker.processes)))
    ranked.sort(key=lambda entry: entry[:2])
    return [endpoint for _, _, endpoint in ranked[:MAX_CONNECTIONS]]
