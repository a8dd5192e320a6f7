"""What gives a position its meaning. It is kept in parts, so that a refusal can name the one that changed."""

from collections.abc import Mapping

Fingerprint = Mapping[str, str | int | bool | None]


def differences(before: Mapping[str, object], after: Mapping[str, object]) -> str:
    """What changed between two fingerprints, in words. Empty if nothing did."""
    return "; ".join(
        f"{name} was {before.get(name)!r} and is now {after.get(name)!r}"
        for name in {**before, **after}
        if before.get(name) != after.get(name)
    )
