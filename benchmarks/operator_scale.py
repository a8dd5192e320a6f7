"""One operator with many DataServices, on a real API server. Their pods are created, and never scheduled.

    hack/cluster run python -m benchmarks.operator_scale [--resources 500] [--unrelated 5000]

The operator is a process that watches the whole cluster. An installed one is paused meanwhile.
"""

import argparse
import asyncio
import json
import os
import re
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path

import aiohttp
import psutil

from benchmarks.harness import print_table, spread, verdict
from feedline_operator.api.kinds import CONFIG_MAP, DATA_SERVICE, DEPLOYMENT, POD, Key, Kind, Manifest
from feedline_operator.kube.client import Client
from feedline_operator.kube.connection import Connection

ROOT = Path(__file__).resolve().parent.parent
GATED = {"schedulingGates": [{"name": "feedline.dev/benchmark"}]}
CHANGES = 20
QUIET_SECONDS = 5
MB = 1e6


def kubectl(*arguments: str) -> str:
    return subprocess.run(["kubectl", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


@contextmanager
def cluster_to_ourselves() -> Iterator[str]:
    """Yields a new namespace."""
    namespace = f"scale-{secrets.token_hex(3)}"
    installed = ("--namespace=feedline-system", "--selector=app.kubernetes.io/name=feedline-operator")
    replicas = kubectl("get", "deployments", *installed, "--output=jsonpath={.items[*].spec.replicas}")
    kubectl("apply", "--server-side", "--force-conflicts", f"--filename={ROOT}/manifests/crds")
    kubectl("wait", "--for=condition=Established", f"--filename={ROOT}/manifests/crds")
    kubectl("create", "namespace", namespace)
    try:
        if replicas:
            kubectl("scale", "deployments", *installed, "--replicas=0")
            kubectl("delete", "pods", *installed)
        yield namespace
    finally:
        print("Deleting the resources...", file=sys.stderr)
        kubectl("delete", "namespace", namespace)
        if replicas:
            kubectl("scale", "deployments", *installed, f"--replicas={replicas}")


class Operator:
    def __init__(self, namespace: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        flags = [f"--namespace={namespace}", f"--http-port={self._port}", "--log-level=warning"]
        flags.append(f"--pod-defaults={json.dumps({'all': {'spec': GATED}})}")
        self._process = psutil.Popen(
            [sys.executable, "-c", "from feedline_operator.main import main; main()", *flags]
        )

    def __enter__(self) -> "Operator":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        self._process.wait()

    def memory(self) -> float:
        return self._process.memory_info().rss / MB

    def peak_memory(self) -> float:
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) * 1024 / MB

    def cpu_seconds(self) -> float:
        return sum(self._process.cpu_times()[:2])

    async def total(self, series: str) -> float:
        """The sum of the metrics that match a pattern."""
        assert self._process.poll() is None, "the operator has exited"
        try:
            async with aiohttp.request("GET", f"http://127.0.0.1:{self._port}/metrics") as response:
                text = await response.text()
        except aiohttp.ClientConnectionError:
            return 0
        return sum(map(float, re.findall(rf"^feedline_operator_{series}\S* (\S+)$", text, re.MULTILINE)))

    async def writes(self) -> float:
        return await self.total('api_requests_total(?!.*"GET")(?!.*"leases")')

    async def reach(self, series: str, value: float) -> None:
        while await self.total(series) < value:
            await asyncio.sleep(0.25)

    async def settle(self) -> None:
        """Waits until it has made no pass for a while."""
        passes = -1.0
        while passes != (passes := await self.total("passes_total")):
            await asyncio.sleep(QUIET_SECONDS)


def manifest(kind: Kind, namespace: str, name: str, **body: object) -> Manifest:
    return {
        "apiVersion": kind.api_version,
        "kind": kind.name,
        "metadata": {"namespace": namespace, "name": name},
        **body,
    }


async def create_all(client: Client, kind: Kind, manifests: Iterable[Manifest]) -> None:
    remaining = iter(manifests)

    async def create() -> None:
        for each in remaining:
            await client.create(kind, each)

    await asyncio.gather(*(create() for _ in range(8)))


async def create_services(client: Client, namespace: str, count: int) -> None:
    await client.create(
        CONFIG_MAP, manifest(CONFIG_MAP, namespace, "code", data={"pipelines.py": "#" * 2000})
    )
    spec = {
        "code": {"configMapName": "code"},
        "pipelines": [{"name": "train", "entrypoint": "pipelines:train"}],
        "workers": {"replicas": 1},
    }
    services = (manifest(DATA_SERVICE, namespace, f"data-{n}", spec=spec) for n in range(count))
    await create_all(client, DATA_SERVICE, services)


async def create_unrelated(client: Client, namespace: str, count: int) -> None:
    """Mostly ConfigMaps, the one kind that the operator cannot watch by its own label."""
    pod = GATED | {"containers": [{"name": "other", "image": "localhost/other"}]}
    pods = count // 5
    await create_all(client, POD, (manifest(POD, namespace, f"other-{n}", spec=pod) for n in range(pods)))
    maps = (
        manifest(CONFIG_MAP, namespace, f"other-{n}", data={"text": "x" * 10_000})
        for n in range(count - pods)
    )
    await create_all(client, CONFIG_MAP, maps)


async def wait_for_watched(
    client: Client, kind: Kind, namespace: str, since: str, is_done: Callable[[Manifest], bool]
) -> None:
    watch = client.watch(kind, namespace, labels="", since=since, seconds=600, metadata_only=False)
    async with aclosing(watch) as changes:
        async for change, changed in changes:
            if change != "BOOKMARK" and is_done(changed):
                return
    raise TimeoutError(f"the operator left {kind.plural} unchanged")


async def answer_time(client: Client, service: Key) -> float:
    """From asking for another worker until a watch shows the Deployment's new size."""
    since = await client.current_version(DEPLOYMENT, service.namespace, labels="")
    began = time.perf_counter()
    await client.patch(DATA_SERVICE, service, {"spec": {"workers": {"replicas": 2}}})

    def is_resized(deployment: Manifest) -> bool:
        return (deployment["metadata"]["name"], deployment["spec"]["replicas"]) == (
            f"{service.name}-workers",
            2,
        )

    await wait_for_watched(client, DEPLOYMENT, service.namespace, since, is_resized)
    return time.perf_counter() - began


async def measure(client: Client, namespace: str, options: argparse.Namespace) -> AsyncIterator[list[str]]:
    count = options.resources
    await create_services(client, namespace, count)
    pending = {f"data-{n}" for n in range(count)}

    def all_have_a_status(service: Manifest) -> bool:
        if service.get("status", {}).get("observedGeneration"):
            pending.discard(service["metadata"]["name"])
        return not pending

    since = await client.current_version(DATA_SERVICE, namespace, labels="")
    began = time.perf_counter()
    with Operator(namespace) as operator:
        await wait_for_watched(client, DATA_SERVICE, namespace, since, all_have_a_status)
        took, cpu = time.perf_counter() - began, operator.cpu_seconds()
        workers = [
            each for each in await client.keys(DEPLOYMENT, namespace) if each.name.endswith("-workers")
        ]
        assert len(workers) == count, "some services have a status and no workers"
        result = f"{took:.1f} s, with {cpu:.1f} s of the operator's CPU"
        yield [
            f"From its start until {count} new services have children and a status",
            result,
            verdict(took < 60, "60 s"),
        ]

        await operator.settle()
        before = operator.memory()
        await create_unrelated(client, namespace, options.unrelated)
        await operator.settle()
        growth = operator.memory() - before
        yield [
            f"Memory added by {options.unrelated} unrelated objects",
            f"{growth:+.1f} MB",
            verdict(growth < 2, "2 MB"),
        ]

        times = [await answer_time(client, Key(namespace, f"data-{n}")) for n in range(min(CHANGES, count))]
        yield [
            "From a change of spec to that of the child",
            f"{spread(times, '.3f')} s",
            verdict(max(times) < 1, "1 s"),
        ]

        await operator.settle()
        writes, cpu = await operator.writes(), operator.cpu_seconds()
        assert writes, "the operator's writes are not being counted"
        await asyncio.sleep(options.idle_seconds)
        writes, cpu = await operator.writes() - writes, operator.cpu_seconds() - cpu
        result = f"{writes:.0f}, at {cpu / options.idle_seconds:.1%} of a core"
        yield [
            f"Writes but the Lease's in {options.idle_seconds} idle seconds",
            result,
            verdict(writes == 0, "none"),
        ]
        peak = operator.peak_memory()
        yield ["Peak memory", f"{peak:.0f} MB", verdict(peak < 200, "200 MB")]

    began = time.perf_counter()
    with Operator(namespace) as operator:
        await operator.reach("passes_total", count)
        took = time.perf_counter() - began
        await operator.settle()
        writes, peak = await operator.writes(), operator.peak_memory()
        result = f"{took:.1f} s, {writes:.0f} writes, {peak:.0f} MB"
        met = took < 60 and writes == 0 and peak < 200
        yield [
            "A restart among all that, until each has had a pass",
            result,
            verdict(met, "60 s, none, 200 MB"),
        ]


async def run(namespace: str, options: argparse.Namespace) -> list[list[str]]:
    connection = await Connection.load()
    async with connection.session() as session:
        return [row async for row in measure(Client(session, connection.server), namespace, options)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--resources", type=int, default=500)
    parser.add_argument("--unrelated", type=int, default=5000)
    parser.add_argument("--idle-seconds", type=int, default=60)
    options = parser.parse_args()
    # Never the user's own cluster, nor that of a pod in which this runs.
    if not (kubeconfig := os.environ.get("FEEDLINE_DEV_KUBECONFIG")) or kubeconfig != os.environ.get(
        "KUBECONFIG"
    ):
        sys.exit("Run this on the test cluster: hack/cluster run python -m benchmarks.operator_scale")
    os.environ.pop("KUBERNETES_SERVICE_HOST", None)

    with cluster_to_ourselves() as namespace:
        print_table(
            "The operator at scale", ["What", "Result", "Target"], asyncio.run(run(namespace, options))
        )


if __name__ == "__main__":
    main()
