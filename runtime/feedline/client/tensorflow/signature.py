"""What TensorFlow must be told of a loader's batches before it reads any."""

from typing import TYPE_CHECKING, Any

from feedline.client.tensorflow.read_ahead import Mark
from feedline.tfdata.batches import infer_structure

if TYPE_CHECKING:
    from feedline.client.loader import Loader


def find_structure(loader: "Loader") -> Any:
    """From the next few batches, after which the loader is put back."""
    plan, mark = loader._open(), Mark.of(loader)
    outline = plan.outline
    short_tail = outline.batch_size is not None and outline.tail == "keep" and not plan.reading.repeat
    try:
        # Any epoch's start will do, and has more to show than the end of this one.
        if not plan.reading.repeat:
            loader.seek(0)
        return infer_structure(iter(loader), short_tail)
    finally:
        mark.restore(loader)


def epoch_steps(loader: "Loader") -> int | None:
    """None for a stream, and under `repeat`."""
    try:
        return len(loader)
    except TypeError:
        return None
