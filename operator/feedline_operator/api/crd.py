"""CustomResourceDefinitions from the models."""

from feedline_operator.api.base import Resource
from feedline_operator.api.kinds import Manifest


def build_crd(resource: type[Resource]) -> Manifest:
    kind = resource.KIND
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{kind.plural}.{kind.group}",
            # Deleting a CRD would delete users' resources.
            "annotations": {"argocd.argoproj.io/sync-options": "Prune=false,Delete=false"},
        },
        "spec": {
            "group": kind.group,
            "scope": "Namespaced",
            "names": {
                "kind": kind.name,
                "plural": kind.plural,
                "singular": kind.name.lower(),
                "categories": ["feedline"],
            },
            "versions": [
                {
                    "name": kind.version,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}} | ({"scale": resource.SCALE} if resource.SCALE else {}),
                    "additionalPrinterColumns": [
                        {"name": name, "type": type_, "jsonPath": path, "priority": priority}
                        for name, type_, path, priority in resource.COLUMNS
                    ],
                    "schema": {"openAPIV3Schema": structural_schema(resource)},
                }
            ],
        },
    }


def structural_schema(resource: type[Resource]) -> Manifest:
    """The model's JSON schema in the restricted dialect that the API server takes."""
    schema = resource.model_json_schema()
    definitions = schema.pop("$defs")
    root = _restrict(schema, definitions)
    root["properties"] = {
        # The API server has its own schema for the first three.
        "apiVersion": {"type": "string"},
        "kind": {"type": "string"},
        "metadata": {"type": "object"},
        "spec": root["properties"]["spec"],
        "status": root["properties"]["status"],
    }
    root["required"].remove("metadata")
    return root


def _restrict(node: Manifest, definitions: Manifest) -> Manifest:
    node = {key: value for key, value in node.items() if key != "title" and value is not None}
    if "anyOf" in node:
        # `X | None` is an optional X: Kubernetes has no unions, and drops nulls.
        (present,) = (option for option in node.pop("anyOf") if option != {"type": "null"})
        return _restrict(present | node, definitions)
    if "$ref" in node:
        target = definitions[node.pop("$ref").rpartition("/")[2]]
        return _restrict(target | node, definitions)

    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if isinstance(node.get("default"), dict):
        node["default"] = {}  # the API server goes on to fill in the defaults of its fields
    if node.get("additionalProperties") is True:
        node["x-kubernetes-preserve-unknown-fields"] = node.pop("additionalProperties")
    for key in ("items", "additionalProperties"):
        if key in node:
            node[key] = _restrict(node[key], definitions)
    if "properties" in node:
        node["properties"] = {
            name: _restrict(field, definitions) for name, field in node["properties"].items()
        }
    return dict(sorted(node.items()))  # whichever order this release of pydantic has
