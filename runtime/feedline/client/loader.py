"""What a trainer iterates."""

import functools
import logging
import os
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

from feedline.client.crew import RemoteOptions
from feedline.client.feed import Feed
from feedline.client.feeds import complete, local_feed
from feedline.client.handover import Handover, Loop, Step, StepLoop
from feedline.client.origin import checked_pipeline, encode_params, find_service
from feedline.client.ranks import Place, checked_place, find_place
from feedline.client.remote import RemoteFeed
from feedline.client.sharding import require_fit
from feedline.client.state import State, StateDict, decode_state, encode_state
from feedline.devices.device import HOST, Device
from feedline.devices.lookup import checked_device, find_device
from feedline.errors import ConfigError
from feedline.pipeline.arguments import MAX_COUNT, require_choice, require_timeout, whole_number
from feedline.pipeline.builder import Pipeline
from feedline.pipeline.executor import Executor
from feedline.pipeline.plan import Plan, Reading
from feedline.wire.credentials import find_tls_dir

if TYPE_CHECKING:
    from feedline.client.tensorflow.bridge import TfBridge

log = logging.getLogger("feedline")


class Loader:
    """Reads this rank's slice of each global batch. One `for` loop is one epoch.

    Args:
        pipeline: A name that the service offers, or a `Pipeline`, which runs in this process and gives the
            same bytes.
        service: The dispatcher's `host:port`. By default `FEEDLINE_SERVICE`.
        params: Keyword-only parameters for the service's pipeline function, as JSON values.
        seed: Chooses the order and all augmentation. It must be the same on every rank.
        rank, world_size: By default found at first use, from `device`, the framework or the environment.
        repeat: Run on across epochs for ever, with no tail.
        device: Where arrays arrive: `"cuda"` for CuPy, a `torch.device`, a `jax.Device`, or a JAX `Sharding`,
            of which this host's rows become its part. By default they are NumPy arrays.
        transport: `"tcp"` turns shared memory off.
        timeout: Seconds to wait for a step before raising `ServiceTimeoutError`. None waits for ever.
        prefetch_bytes: About the most that is fetched ahead of the trainer.
        on_code_change: What to do when a worker turns up with other code for this pipeline.
        max_errors: The most bad records that all stages together may skip for this reader in an epoch.
        tls_dir: A folder with tls.crt, tls.key and ca.crt, for mutual TLS. By default `FEEDLINE_TLS_DIR`.
    """

    def __init__(
        self,
        pipeline: str | Pipeline,
        *,
        service: str | None = None,
        params: Mapping[str, Any] | None = None,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        repeat: bool = False,
        device: Any = None,
        transport: Literal["auto", "tcp"] = "auto",
        timeout: float | None = 600,
        prefetch_bytes: int = 512 << 20,
        on_code_change: Literal["warn", "fail"] = "warn",
        max_errors: int | None = None,
        tls_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        require_choice("transport", transport, ("auto", "tcp"))
        require_choice("on_code_change", on_code_change, ("warn", "fail"))
        require_timeout(timeout)
        self._origin: Pipeline | RemoteOptions
        if isinstance(pipeline, str):
            self._origin = RemoteOptions(
                service=find_service(service, pipeline),
                pipeline=pipeline,
                params=encode_params(params),
                job=os.environ.get("FEEDLINE_JOB", ""),
                shared_memory=transport == "auto",
                timeout=timeout,
                prefetch_bytes=whole_number("prefetch_bytes", prefetch_bytes, 1),
                on_code_change=on_code_change,
                tls_dir=find_tls_dir(tls_dir),
            )
        else:
            self._origin = checked_pipeline(pipeline, service, params)
        self._seed = whole_number("seed", seed, 0, 2**64 - 1)
        self._repeat = bool(repeat)
        self._device_spec = checked_device(device)
        self._place = checked_place("rank", rank, "world_size", world_size)

        self._handover = Handover(None if max_errors is None else whole_number("max_errors", max_errors))
        self._cursor = self._handover.cursor
        self._plan: Plan | None = None
        self._tf: TfBridge | None = None

    # --- Reading

    def __iter__(self) -> Iterator[Any]:
        plan = self._ready_plan()
        if plan.outline.tail == "pad" and plan.outline.mask is None and not self._repeat:
            raise ConfigError(
                'tail="pad" repeats rows, and plain iteration would hide which; put the marks into the data '
                'with .batch(size, tail="pad", mask="valid"), or iterate loader.steps()'
            )
        return Loop(self._handover, plan, self)

    def steps(self) -> Iterator[Step]:
        """Like iterating the loader, with each batch's marks and position."""
        return StepLoop(self._handover, self._ready_plan(), self)

    def as_tf_dataset(self, element_spec: Any = None) -> Any:
        """The batches as a `tf.data.Dataset`, of which each iterator is one loop.

        Without an `element_spec`, the first few batches are computed to find one, and are not lost.
        """
        return self._bridge().dataset(element_spec)

    def keras_callback(self) -> Any:
        """First among `fit`'s callbacks, it has the state count trained steps, whatever is read ahead."""
        return self._bridge().callback()

    def __len__(self) -> int:
        """The steps in a whole epoch."""
        if self._repeat:
            raise TypeError("a loader with repeat=True has no length")
        plan = self._ready_plan()
        if plan.lanes:
            raise TypeError("a stream has no length: its end is found by reading it")
        return plan.steps_from(0)

    def __bool__(self) -> bool:
        # Otherwise `if loader:` would wait for the service, or fail under repeat.
        return True

    @property
    def rank(self) -> int:
        return self._find_place().rank

    @property
    def world_size(self) -> int:
        return self._find_place().world_size

    # --- Position

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. It advances when an epoch's last batch is handed over."""
        return trained.epoch if self._tf and (trained := self._tf.trained()) else self._cursor.current_epoch

    def set_epoch(self, epoch: int) -> None:
        """Have the next loop read `epoch`. After a load, naming the state's own epoch keeps the position."""
        if self._cursor.set_epoch(whole_number("epoch", epoch)):
            self._handover.moved()

    @property
    def sampler(self) -> "_Sampler":
        """For frameworks that call `loader.sampler.set_epoch`."""
        return _Sampler(self)

    batch_sampler = None
    """Lightning reads this of anything that has a `sampler`."""

    def seek(self, step: int) -> None:
        """Have the next loop begin at the step whose `Step.index` is `step`."""
        plan = self._ready_plan()
        if self._repeat or plan.lanes:
            step = whole_number("the step to seek", step, 0, MAX_COUNT // plan.batch)
        else:
            steps = plan.steps_from(0)
            step = whole_number(f"in an epoch of {steps} steps, the step to seek", step, 0, steps)
        self._cursor.seek(plan, step)
        self._handover.moved()

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON, of which any rank's will do. It counts rows handed over, never prefetched ones."""
        hand = self._handover
        if self._open().lanes and hand.feed and not hand.closed:
            hand.feed.refresh()
        return self._tf.state() if self._tf else self._own_state()

    def load_state_dict(self, state: StateDict | Sequence[StateDict]) -> None:
        """Go on from any one rank's state, or a list of them, with any world size.

        An indexed pipeline may have another batch size, too.
        """
        self._cursor.jump(*decode_state(state, self._open(), self._handover.book))
        self._handover.moved()

    # --- Life cycle

    def stats(self) -> dict[str, Any]:
        """The steps handed over and the time spent waiting for them, with connections or stages' costs."""
        hand = self._handover
        elapsed = time.monotonic() - hand.first_fetch if hand.first_fetch else 0.0
        return {
            "epoch": self.epoch,
            "steps": self._cursor.steps,
            "skipped": self._cursor.skipped,
            "steps_per_second": self._cursor.steps / elapsed if elapsed else 0.0,
            "waiting": hand.wait_seconds / elapsed if elapsed else 0.0,
            "wait_seconds": hand.wait_seconds,
            **(hand.feed.stats() if hand.feed else {}),
        }

    def close(self) -> None:
        """Hang up on the service. Batches stay valid, and `state_dict` still works."""
        self._handover.closed = True
        self._handover.moved()
        if self._handover.feed:
            self._handover.feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # --- Internals

    @functools.cached_property
    def _device(self) -> Device:
        """Found at first use, by when the trainer has chosen its current GPU."""
        return find_device(self._device_spec)

    def _bridge(self) -> "TfBridge":
        from feedline.client.tensorflow.bridge import TfBridge

        self._tf = self._tf or TfBridge(self)
        return self._tf

    def _find_place(self) -> Place:
        self._place = self._place or find_place(self._device)
        return self._place

    def _open(self) -> Plan:
        if self._plan is None:
            hand = self._handover
            hand.require_open()
            place = self._find_place()
            if hand.feed is None:
                hand.feed = self._make_feed(place)
                weakref.finalize(self, _close_feed, hand)
            plan = Plan(hand.feed.outline(), Reading(self._seed, *place, self._repeat))
            require_fit(self._device, plan)
            if plan.rows and not plan.steps_from(0):
                log.warning(
                    'tail="drop" leaves every epoch empty: %d rows, in batches of %d', plan.rows, plan.batch
                )
            hand.feed, self._plan = complete(hand.feed, plan, hand.book, self._device), plan
        return self._plan

    def _own_state(self) -> dict[str, Any]:
        """From what is known now, with no call to the dispatcher."""
        state = State(self._cursor.position, self._cursor.finished)
        return encode_state(state, self._open(), self._handover.book)

    def _make_feed(self, place: Place) -> Feed:
        hand, origin = self._handover, self._origin
        hand.owner = None if self._device == HOST and isinstance(origin, Pipeline) else os.getpid()
        if isinstance(origin, Pipeline):
            return local_feed(Executor(origin), hand.book)
        return RemoteFeed(origin, place, self._cursor, hand.book)

    def _ready_plan(self) -> Plan:
        plan = self._open()
        plan.require_even_tail(0)
        return plan


def _close_feed(handover: Handover) -> None:
    if handover.feed:
        handover.feed.close()


@dataclass(frozen=True)
class _Sampler:
    loader: Loader

    def set_epoch(self, epoch: int) -> None:
        # Under repeat, a framework's epochs are just so many steps, and have nothing to do with the data's.
        if not self.loader._repeat:
            self.loader.set_epoch(epoch)
