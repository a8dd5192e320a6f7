"""The dispatcher's gRPC service, as its callers see it."""

from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from feedline.errors import ProtocolError, UnavailableError
from feedline.wire import control_pb2 as control
from feedline.wire.address import Address

HEARTBEAT_SECONDS = 1.0
DISPATCHER = control.DESCRIPTOR.services_by_name["Dispatcher"]

_PASSING_FAULTS = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.ABORTED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
}
_CHANNEL_OPTIONS = [
    # Steps cannot go through a web proxy, so control does not either.
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.service_config_disable_resolution", 1),
]

Response = TypeVar("Response", bound=Message)


class DispatcherClient:
    """For one thread at a time."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._channel: grpc.Channel | None = None

    def worker_heartbeat(self, request: control.WorkerHeartbeatRequest, timeout: float) -> None:
        self._call("WorkerHeartbeat", request, control.WorkerHeartbeatResponse, timeout)

    def reader_heartbeat(
        self, request: control.ReaderHeartbeatRequest, timeout: float
    ) -> control.ReaderHeartbeatResponse:
        return self._call("ReaderHeartbeat", request, control.ReaderHeartbeatResponse, timeout)

    def status(self, timeout: float) -> control.ServiceStatus:
        return self._call("GetStatus", control.GetStatusRequest(), control.ServiceStatus, timeout)

    def close(self) -> None:
        if self._channel:
            self._channel.close()
            self._channel = None

    def _call(self, method: str, request: Message, response: type[Response], timeout: float) -> Response:
        if self._channel is None:
            self._channel = grpc.insecure_channel(f"dns:///{self.address}", _CHANNEL_OPTIONS)
        call: Any = self._channel.unary_unary(
            f"/{DISPATCHER.full_name}/{method}", type(request).SerializeToString, response.FromString
        )
        try:
            answer: Response = call(request, timeout=timeout)
        except grpc.RpcError as error:
            # A new channel looks the name up again, and forgets a dead connection and gRPC's long back-off.
            self.close()
            if error.code() in _PASSING_FAULTS:
                raise UnavailableError(
                    f"no dispatcher answers at {self.address} ({error.details()})"
                ) from None
            raise ProtocolError(
                f"{self.address} does not answer as a Feedline dispatcher "
                f"({error.code().name}: {error.details()})"
            ) from None
        return answer
