"""A loader as a `tf.data.Dataset`, and the callback by which Keras says what it has trained on."""

import functools
from typing import TYPE_CHECKING, Any

from feedline.client.tensorflow.read_ahead import Mark, ReadAhead
from feedline.client.tensorflow.signature import epoch_steps, find_structure
from feedline.devices.device import HOST, Array
from feedline.errors import ConfigError
from feedline.extras import require_extra
from feedline.pipeline.nest import FieldError, Path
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

    def state(self) -> dict[str, Any]:
        self._read_ahead.warn_if_in_doubt()
        return (self.trained() or Mark.of(self._loader)).state

    def dataset(self, element_spec: Any) -> Any:
        tf, loader = require_extra("tensorflow", "tensorflow", "as_tf_dataset"), self._loader
        iter(loader)  # so that a refusal comes now, and not wrapped in TensorFlow's error
        structure = find_structure(loader) if element_spec is None else _from_spec(tf, element_spec)
        signature = tuple(tf.TensorSpec(leaf.shape, tf.as_dtype(leaf.dtype)) for _, leaf in leaves(structure))
        rebuild = tf.autograph.experimental.do_not_convert(lambda *tensors: fill(structure, iter(tensors)))
        check = functools.partial(_checked, structure, list(leaves(structure)))
        generate = functools.partial(tf.data.Dataset.from_generator, output_signature=signature)
        # Not a Python generator, which after an error would look as if it had ended.
        dataset = generate(lambda: map(check, self._read_ahead.loop()))
        # Nothing, repeated, ends at once and yet counts as endless. So take() then declares a length, and
        # unlike assert_cardinality() lets a resumed epoch be shorter.
        dataset = dataset.concatenate(generate(tuple).repeat())
        if not loader._repeat:
            steps = epoch_steps(loader)
            dataset = dataset.take(_MOST_STREAM_STEPS if steps is None else steps)
        return dataset.map(rebuild).with_options(_options(tf))

    def callback(self) -> Any:
        read_ahead = self._read_ahead
        read_ahead.expects_reports = True
        keras = require_extra("tensorflow", "keras", "keras_callback")

        class FeedlineCallback(keras.callbacks.Callback):  # type: ignore[misc, name-defined]
            def set_params(self, params: dict[str, Any]) -> None:
                super().set_params(params)
                if params.get("steps") == _MOST_STREAM_STEPS:
                    params["steps"] = None  # for the progress bar, which comes after us

            def on_train_begin(self, logs: Any = None) -> None:
                read_ahead.set_training(True)

            def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
                self._first = batch
                read_ahead.in_step = True

            def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
                read_ahead.count(batch - self._first + 1)

            def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
                read_ahead.in_step = False  # the step that found the data at its end has no end of its own

            def on_train_end(self, logs: Any = None) -> None:
                read_ahead.set_training(False)

        return FeedlineCallback()


def _checked(structure: Any, expected: list[tuple[Path, Leaf]], batch: Any) -> tuple[Array, ...]:
    arrays = components(structure, batch)
    for (path, leaf), array in zip(expected, arrays, strict=True):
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
