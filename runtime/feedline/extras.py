"""Libraries that only some features need."""

import importlib
from typing import Any

from feedline.errors import ConfigError


def require_extra(extra: str, module: str, user: str) -> Any:
    """Returns `module`, or says that `user` needs the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{user} needs Feedline's {extra!r} extra ({error}). "
            f"In the checkout, run: pip install '.[{extra}]'"
        ) from error
