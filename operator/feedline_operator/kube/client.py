"""The Kubernetes API, in plain JSON."""

import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus

import aiohttp
from kubernetes.aio import client, config

from feedline_operator.api.kinds import Key, Kind, Manifest
from feedline_operator.objects.metadata import MANAGER, name_of

_REQUEST_TIMEOUT = 20
_PAGE_SIZE = 250
# Not 500: that is how server-side apply answers a misspelt field.
_TRANSIENT_STATUSES = {
    HTTPStatus.CONFLICT,
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
}


class CredentialsError(Exception):
    """There is neither a service account nor a usable kubeconfig."""


class ApiError(Exception):
    """A request failed. `status` is its HTTP status, or `None` if no answer came."""

    def __init__(self, status: int | None, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_transient(self) -> bool:
        """Whether the failure says nothing about the request itself."""
        return self.status is None or self.status in _TRANSIENT_STATUSES


class Client:
    def __init__(self, api: client.ApiClient) -> None:
        self._api = api

    async def serves(self, kind: Kind) -> bool:
        group = await self._request_if_found("GET", _group_path(kind))
        return group is not None and any(resource["name"] == kind.plural for resource in group["resources"])

    async def get(self, kind: Kind, key: Key) -> Manifest | None:
        return await self._request_if_found("GET", _object_path(kind, key))

    async def find(
        self, kind: Kind, namespace: str | None = None, *, labels: str = "", fields: str = ""
    ) -> list[Manifest]:
        """The objects that match both selectors, in one namespace or in all."""
        query = {"labelSelector": labels, "fieldSelector": fields, "limit": str(_PAGE_SIZE)}
        found: list[Manifest] = []
        while True:
            page = await self._request("GET", _collection_path(kind, namespace), query=query)
            # The items of a list come without these two.
            found += [{"apiVersion": kind.api_version, "kind": kind.name} | item for item in page["items"]]
            query["continue"] = page["metadata"].get("continue")
            if not query["continue"]:
                return found

    async def create(self, kind: Kind, manifest: Manifest) -> Manifest:
        path = _collection_path(kind, manifest["metadata"]["namespace"])
        return await self._request("POST", path, query={"fieldManager": MANAGER}, body=manifest)

    async def apply(self, kind: Kind, manifest: Manifest) -> Manifest:
        """Server-side apply, which takes back any of these fields that somebody else has changed."""
        return await self._request(
            "PATCH",
            _object_path(kind, key_of(manifest)),
            query={"fieldManager": MANAGER, "force": "true"},
            body=_as_yaml(manifest),
            # Without the charset, the library would encode the body once more, as JSON.
            content_type="application/apply-patch+yaml; charset=utf-8",
        )

    async def patch(self, kind: Kind, key: Key, changes: Manifest) -> Manifest:
        """Changes these fields alone."""
        return await self._request(
            "PATCH",
            _object_path(kind, key),
            query={"fieldManager": MANAGER},
            body=changes,
            content_type="application/merge-patch+json",
        )

    async def replace_status(self, kind: Kind, manifest: Manifest) -> None:
        """Fails with 409 if the object has changed since `manifest` was read."""
        path = _object_path(kind, key_of(manifest)) + "/status"
        await self._request("PUT", path, query={"fieldManager": MANAGER}, body=manifest)

    async def delete(self, kind: Kind, manifest: Manifest) -> None:
        """Deletes this very object, never a later one of the same name."""
        options = {"preconditions": {"uid": manifest["metadata"]["uid"]}, "propagationPolicy": "Background"}
        await self._request_if_found("DELETE", _object_path(kind, key_of(manifest)), body=options)

    async def _request_if_found(
        self, method: str, path: str, body: Manifest | None = None
    ) -> Manifest | None:
        try:
            return await self._request(method, path, body=body)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def _request(
        self,
        method: str,
        path: str,
        *,
        query: dict[str, str] | None = None,
        body: Manifest | str | None = None,
        content_type: str = "application/json",
    ) -> Manifest:
        request = await self._api.param_serialize(
            method,
            path,
            query_params=[(name, value) for name, value in (query or {}).items() if value],
            header_params={"Accept": "application/json", "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        try:
            response = await self._api.call_api(*request, _request_timeout=_REQUEST_TIMEOUT)
            content = await response.read()  # type: ignore[no-untyped-call]
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ApiError(None, f"no answer from the API server: {error or type(error).__name__}") from error
        if response.status >= HTTPStatus.BAD_REQUEST:
            raise ApiError(response.status, _error_message(content))
        answer: Manifest = json.loads(content)
        return answer


@asynccontextmanager
async def connect() -> AsyncIterator[Client]:
    """Logs in as the pod's service account, or else with the current kubeconfig, as kopf does."""
    configuration = client.Configuration()
    try:
        config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
    except config.ConfigException:
        try:
            await config.load_kube_config(client_configuration=configuration)  # type: ignore[no-untyped-call]
        except config.ConfigException as error:
            raise CredentialsError(f"not in a pod, and the kubeconfig is unusable: {error}") from error
    async with client.ApiClient(configuration) as api:
        yield Client(api)


def key_of(manifest: Manifest) -> Key:
    return Key(manifest["metadata"]["namespace"], name_of(manifest))


def _as_yaml(manifest: Manifest) -> str:
    """JSON with YAML's escapes. JSON's own, for a character above U+FFFF, is not valid YAML."""
    text = json.dumps(manifest, ensure_ascii=False)
    return re.sub("[^ -~]", lambda match: f"\\U{ord(match[0]):08x}", text)


def _group_path(kind: Kind) -> str:
    return f"/apis/{kind.api_version}" if kind.group else f"/api/{kind.version}"


def _collection_path(kind: Kind, namespace: str | None) -> str:
    scope = f"/namespaces/{namespace}" if namespace else ""
    return f"{_group_path(kind)}{scope}/{kind.plural}"


def _object_path(kind: Kind, key: Key) -> str:
    return f"{_collection_path(kind, key.namespace)}/{key.name}"


def _error_message(content: bytes) -> str:
    try:
        return str(json.loads(content)["message"])
    except (ValueError, KeyError, TypeError):  # a proxy's page instead of a Status
        return content.decode(errors="replace").strip()
