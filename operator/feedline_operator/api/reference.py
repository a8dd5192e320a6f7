"""The API reference, as Markdown, from the same schemas as the CRDs."""

import json
from collections.abc import Iterator

from feedline_operator.api.base import Resource
from feedline_operator.api.crd import structural_schema
from feedline_operator.api.kinds import Manifest

_LIMITS = {
    "minimum": "At least {}.",
    "maximum": "At most {}.",
    "maxLength": "At most {} characters.",
    "maxItems": "At most {} items.",
    "pattern": "Matches `{}`.",
}


def render_reference(resource: type[Resource]) -> str:
    schema = structural_schema(resource)
    lines = [f"# {resource.KIND.name}", "", f"`{resource.KIND.api_version}`. {schema['description']}"]
    for section in ("spec", "status"):
        part = schema["properties"][section]
        lines += ["", f"## `{section}`", "", part["description"], ""]
        lines += ["| Field | Type | Default | Description |", "|---|---|---|---|", *_rows(part, "")]
    lines += ["", "## Rules", "", "Besides the limits above, the API server enforces these:", ""]
    lines += [
        f"- {message}" for message in _rule_messages(schema) + _rule_messages(schema["properties"]["spec"])
    ]
    return "\n".join(lines) + "\n"


def _rows(parent: Manifest, prefix: str) -> Iterator[str]:
    for name, field in parent.get("properties", {}).items():
        if "default" in field:
            default = f"`{json.dumps(field['default'])}`"
        else:
            default = "required" if name in parent.get("required", ()) else ""
        yield f"| `{prefix}{name}` | {field['type']} | {default} | {_describe(field)} |"
        if "items" in field:
            yield from _rows(field["items"], f"{prefix}{name}[].")
        else:
            yield from _rows(field, f"{prefix}{name}.")


def _describe(field: Manifest) -> str:
    sentences = [field["description"]]
    if "enum" in field:
        sentences.append(f"One of: {', '.join(f'`{value}`' for value in field['enum'])}.")
    sentences += [text.format(field[key]) for key, text in _LIMITS.items() if key in field]
    return " ".join(sentences)


def _rule_messages(node: Manifest) -> list[str]:
    return [rule["message"] for rule in node.get("x-kubernetes-validations", ())]
