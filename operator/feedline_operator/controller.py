"""Runs one reconciler: changes become keys on a queue, and each key becomes a pass."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Mapping, Set
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Generic

from feedline_operator.api.kinds import EVENT, Key, Kind
from feedline_operator.kube.client import ApiError, Client, key_of
from feedline_operator.objects.conditions import Finding
from feedline_operator.objects.events import build_event
from feedline_operator.objects.metadata import is_terminating
from feedline_operator.queue import WorkQueue
from feedline_operator.reconciler import Input, Outcome, Polling, R, Reconciler

log = logging.getLogger(__name__)

_CONCURRENT_PASSES = 8
_RESYNC_SECONDS = 300.0


class Controller(Generic[R]):
    def __init__(
        self, client: Client, reconciler: Reconciler[R], *, resync_seconds: float = _RESYNC_SECONDS
    ) -> None:
        self.reconciler = reconciler
        self.kind = reconciler.resource_type.KIND
        self._client = client
        self._resync_seconds = resync_seconds
        self._queue: WorkQueue[Key] = WorkQueue()
        self._dependents = _Dependents()

    def start(self, group: asyncio.TaskGroup) -> list[asyncio.Task[None]]:
        """Starts the controller's tasks, which run until they are cancelled."""
        loops = [self._resync(), *(self._work() for _ in range(_CONCURRENT_PASSES))]
        if isinstance(self.reconciler, Polling):
            loops.append(self.reconciler.poll(self._queue.add))
        return [group.create_task(loop) for loop in loops]

    def notice(self, kind: Kind, key: Key, labels: Mapping[str, str]) -> None:
        """Queues every resource that a change to this object concerns."""
        if kind == self.kind:
            self._queue.add(key)
        owner = labels.get(self.reconciler.resource_type.OWNER_LABEL)
        if owner and kind in self.reconciler.child_kinds:
            self._queue.add(Key(key.namespace, owner))
        for dependent in self._dependents.of((kind, key)):
            self._queue.add(dependent)

    async def _resync(self) -> None:
        """Catches what the watches miss: one that starts over reports nothing that vanished meanwhile."""
        while True:
            await asyncio.sleep(self._resync_seconds)
            try:
                listed = {key_of(each) for each in await self._client.find(self.kind)}
            except ApiError as error:
                log.warning("cannot list %s: %s", self.kind.plural, error)
                continue
            for key in listed | self._dependents.resources():
                self._queue.add(key)

    async def _work(self) -> None:
        while True:
            async with self._queue.take() as key:
                outcome, failed = None, True
                try:
                    outcome, failed = await self._pass(key), False
                except ApiError as error:
                    # A conflict only says that the resource changed during the pass.
                    level = logging.DEBUG if error.status == HTTPStatus.CONFLICT else logging.WARNING
                    log.log(level, "%s %s: %s", self.kind.name, key, error)
                except Exception:
                    log.exception("%s %s: the pass failed", self.kind.name, key)
                if failed or (outcome and outcome.retry):
                    self._queue.retry(key)
                else:
                    self._queue.forget(key)
                if outcome and outcome.again_after is not None:
                    self._queue.add_after(key, outcome.again_after)

    async def _pass(self, key: Key) -> Outcome | None:
        """Reconciles one resource, unless it is gone."""
        manifest = await self._client.get(self.kind, key)
        if manifest is None or is_terminating(manifest):
            self._dependents.record(key, frozenset())
            if isinstance(self.reconciler, Polling):
                self.reconciler.forget(key)
            return None
        resource = self.reconciler.resource_type.model_validate(manifest)
        # Before the inputs are read, so that no change can fall between the read and the record.
        self._dependents.record(key, self.reconciler.inputs(resource))

        now = datetime.now(UTC).replace(microsecond=0)
        outcome = await self.reconciler.reconcile(resource, now)
        status = outcome.status.to_manifest()
        if status != resource.status.to_manifest():
            await self._client.replace_status(self.kind, manifest | {"status": status})
            for finding in outcome.events:
                await self._announce(resource, finding, now)
        return outcome

    async def _announce(self, resource: R, finding: Finding, now: datetime) -> None:
        log.info("%s %s: %s: %r", self.kind.name, resource.key, finding.reason, finding.message)
        try:
            await self._client.create(EVENT, build_event(resource, finding, now))
        except ApiError as error:
            log.warning("%s %s: cannot post an event: %s", self.kind.name, resource.key, error)


class _Dependents:
    """Which resources depend on which inputs."""

    def __init__(self) -> None:
        self._inputs: dict[Key, Set[Input]] = {}
        self._dependents: defaultdict[Input, set[Key]] = defaultdict(set)

    def record(self, resource: Key, inputs: Set[Input]) -> None:
        for old in self._inputs.pop(resource, ()):
            self._dependents[old].remove(resource)
            if not self._dependents[old]:
                del self._dependents[old]
        if inputs:
            self._inputs[resource] = inputs
        for new in inputs:
            self._dependents[new].add(resource)

    def of(self, changed: Input) -> Set[Key]:
        return self._dependents.get(changed, frozenset())

    def resources(self) -> Set[Key]:
        return self._inputs.keys()
