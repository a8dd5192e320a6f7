"""Tells whether a live object needs applying, so that a quiet cluster sees no writes."""

from feedline_operator.api.kinds import GROUP, Manifest
from feedline_operator.objects.metadata import digest
from feedline_operator.objects.quantities import amount_of

INTENT_ANNOTATION = f"{GROUP}/intent"

# The API server respells what is in these fields: 8 becomes "8", and 0.5 becomes "500m".
_QUANTITY_FIELDS = {"limits", "requests", "overhead", "sizeLimit", "divisor"}
# One more key in these selects other pods.
_EXACT_FIELDS = {"selector", "podSelector", "ingress"}
# The API server keeps a false in these, and takes their absence for true.
_TRUE_BY_DEFAULT = {"allowPrivilegeEscalation", "automountServiceAccountToken", "enableServiceLinks"}


def stamped(manifest: Manifest) -> Manifest:
    """`manifest` with its own digest as an annotation, which changes even when a field is only removed."""
    metadata = manifest.get("metadata", {})
    annotations = metadata.get("annotations", {}) | {INTENT_ANNOTATION: digest(manifest)}
    return manifest | {"metadata": metadata | {"annotations": annotations}}


def stamp_of(manifest: Manifest) -> str | None:
    stamp: str | None = manifest["metadata"].get("annotations", {}).get(INTENT_ANNOTATION)
    return stamp


def satisfies(live: object, wanted: object) -> bool:
    """Whether all of `wanted` is in `live`, which may hold defaults and other managers' fields too."""
    if live is None:
        return not wanted  # the API server leaves out most empty values
    if isinstance(wanted, dict) and isinstance(live, dict):
        return all(_field_satisfies(key, live.get(key), value) for key, value in wanted.items())
    if isinstance(wanted, list) and isinstance(live, list):
        return len(live) == len(wanted) and all(map(satisfies, live, wanted))
    return live == wanted


def _field_satisfies(field: str, live: object, wanted: object) -> bool:
    if field in _EXACT_FIELDS or field in _TRUE_BY_DEFAULT:
        return live == wanted
    if field in _QUANTITY_FIELDS:
        return satisfies(_amounts(live), _amounts(wanted))
    return satisfies(live, wanted)


def _amounts(value: object) -> object:
    if isinstance(value, dict):
        return {key: _amounts(each) for key, each in value.items()}
    amount = amount_of(value)
    return value if amount is None else amount
