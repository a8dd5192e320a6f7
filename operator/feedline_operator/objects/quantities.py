"""Kubernetes quantities, such as `500m` and `16Gi`."""

import re
from decimal import Decimal

_SCALES = {
    **{suffix: Decimal(1000) ** power for power, suffix in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)},
    **{f"{prefix}i": Decimal(1024) ** power for power, prefix in enumerate("KMGTPE", 1)},
}
_QUANTITY = re.compile(rf"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{{1,3}})?)({'|'.join(_SCALES)})")


def amount_of(quantity: object) -> Decimal | None:
    """The number that a quantity stands for, or None if it is malformed."""
    match = _QUANTITY.fullmatch(str(quantity))
    return Decimal(match[1]) * _SCALES[match[2]] if match else None
