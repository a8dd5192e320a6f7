"""A loader as a `tf.data.Dataset`, and the callback by which Keras says what it has trained on."""

import importlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from feedline.client.read_ahead import Mark, ReadAhead
from feedline.client.signature import epoch_steps, find_structure
from feedline.devices.device import HOST, Array
from feedline.errors import ConfigError
from feedline.pipeline.nest import FieldError
from feedline.tfdata.batches import components
from feedline.tfdata.structure import Leaf, fill, leaves

if TYPE_CHECKING:
    from feedline.client.loader import Loader

# Told nothing, Keras takes the length of its first epoch for that of all, even if a resume made it short.
_MOST_STREAM_STEPS = 2**31 - 1


class TfBridge:
    def __init__(self, loader: "Loader") -> None:
        if loader._device != HOST:
            raise ConfigError("tf.data takes batches on the host, so leave the loader's device out")
        self._loader = loader
        self._read_ahead = ReadAhead(loader)

    def trained(self) -> Mark | None:
        return self._read_ahead.trained()

    def dataset(self, element_spec: Any) -> Any:
        tf, loader = _require("tensorflow"), self._loader
        iter(loader)  # so that a refusal comes now, and not wrapped in TensorFlow's error
        structure = find_structure(loader) if element_spec is None else _from_spec(tf, element_spec)
        signature = tuple(tf.TensorSpec(leaf.shape, tf.as_dtype(leaf.dtype)) for _, leaf in leaves(structure))
        rebuild = tf.autograph.experimental.do_not_convert(lambda *tensors: fill(structure, iter(tensors)))
        # Unlike assert_cardinality(), repeat().take() declares a length and lets a resumed epoch be shorter.
        dataset = tf.data.Dataset.from_generator(
            _Passes(self._read_ahead, structure), output_signature=signature
        )
        dataset = dataset.repeat()
        if not loader._repeat:
            steps = epoch_steps(loader)
            dataset = dataset.take(_MOST_STREAM_STEPS if steps is None else steps)
        return dataset.map(rebuild).with_options(_options(tf))

    def callback(self) -> Any:
        read_ahead = self._read_ahead
        read_ahead.expects_reports = True

        class FeedlineCallback(_require("keras").callbacks.Callback):  # type: ignore[misc]
            def set_params(self, params: dict[str, Any]) -> None:
                super().set_params(params)
                if params.get("steps") == _MOST_STREAM_STEPS:
                    params["steps"] = None  # for the progress bar, which comes after us

            def on_train_begin(self, logs: Any = None) -> None:
                read_ahead.set_training(True)

            def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
                self._first = batch

            def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
                read_ahead.count(batch - self._first + 1)

            def on_train_end(self, logs: Any = None) -> None:
                read_ahead.set_training(False)

        return FeedlineCallback()


class _Passes:
    """Each call is a loop. The one that `repeat()` makes after an early end is empty, which stops it."""

    def __init__(self, read_ahead: ReadAhead, structure: Any) -> None:
        self._read_ahead = read_ahead
        self._structure = structure
        self._leaves = list(leaves(structure))
        self._just_ended = False

    def __call__(self) -> Iterator[tuple[Array, ...]]:
        if self._just_ended:
            self._just_ended = False
            return
        any_batch = False
        for batch in self._read_ahead.loop():
            any_batch = True
            yield self._checked(components(self._structure, batch))
        self._just_ended = any_batch

    def _checked(self, arrays: list[Array]) -> tuple[Array, ...]:
        for (path, leaf), array in zip(self._leaves, arrays, strict=True):
            if not leaf.admits(array.shape):
                problem = FieldError(path, f"has shape {array.shape}, where TensorFlow expects {leaf.shape}")
                raise ConfigError(f"{problem}; give as_tf_dataset an element_spec with None for what varies")
        return tuple(arrays)


def _options(tf: Any) -> Any:
    options = tf.data.Options()
    # The loader reads ahead by itself, and each of these would have tf.data take steps that nobody asked for.
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    options.experimental_warm_start = False
    # These are this rank's rows already.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return options


def _from_spec(tf: Any, element_spec: Any) -> Any:
    specs = [spec for _, spec in leaves(element_spec)]
    if not all(isinstance(spec, tf.TensorSpec) for spec in specs):
        raise ConfigError(f"element_spec must be dicts and tuples of tf.TensorSpec, not {element_spec!r}")
    shapes = (None if spec.shape.rank is None else tuple(spec.shape) for spec in specs)
    return fill(element_spec, map(Leaf, (spec.dtype.as_datatype_enum for spec in specs), shapes))


def _require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"this needs {module}, which comes with Feedline's tensorflow extra: {error}"
        ) from None
