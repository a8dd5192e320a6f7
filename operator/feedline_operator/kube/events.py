"""Reads the events in which Kubernetes tells what no object's status does."""

from feedline_operator.api.kinds import EVENT, Manifest
from feedline_operator.kube.client import Client


async def events_about(client: Client, subject: Manifest, *fields: str) -> list[Manifest]:
    """`fields` are further selectors, such as `reason=FailedCreate`."""
    metadata = subject["metadata"]
    selector = ",".join([f"involvedObject.uid={metadata['uid']}", *fields])
    return await client.find(EVENT, metadata["namespace"], fields=selector)
