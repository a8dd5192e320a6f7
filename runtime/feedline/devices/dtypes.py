"""bfloat16, float8 and the other dtypes that NumPy lacks."""

from typing import Any

import numpy as np


def is_extended(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ == "ml_dtypes"


def extended_dtype(name: str) -> np.dtype[Any]:
    # Importing it takes longer than all the rest of a worker's start.
    import ml_dtypes

    kind = getattr(ml_dtypes, name, None)
    if not (isinstance(kind, type) and issubclass(kind, np.generic)):
        raise TypeError(f"there is no dtype named {name!r}")
    return np.dtype(kind)
