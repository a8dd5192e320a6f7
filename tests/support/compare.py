import numpy as np


def frozen(value):
    """A value that is equal to another's only if types, dtypes, shapes and every byte are."""
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return dict, [(frozen(key), frozen(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [frozen(item) for item in value]
    return type(value), repr(value)


def frozen_steps(steps):
    return [(step.epoch, step.index, frozen(step.valid), frozen(step.data)) for step in steps]


def valid_ids(steps):
    return [int(record) for step in steps for record in step.data["id"][step.valid]]
