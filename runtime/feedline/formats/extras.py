"""Libraries that only some readers need."""

import importlib

from feedline.errors import ConfigError


def require_extra(extra: str, module: str, user: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{user} needs Feedline's {extra!r} extra ({error}). "
            f"In the checkout, run: pip install '.[{extra}]'"
        ) from error
