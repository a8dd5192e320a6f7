"""Calls to TensorFlow's own dispatcher and workers."""

import functools
import math
import time
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from feedline.errors import (
    FeedlineError,
    PipelineError,
    ProtocolError,
    RefusedError,
    ServiceTimeoutError,
    UnavailableError,
)
from feedline.tfdata.protocol import DISPATCHER_NAME, MAX_MESSAGE_BYTES, WORKER_NAME, UnknownIdError
from feedline.tfdata.protos.service_pb2 import ElementRequest
from feedline.wire import fields
from feedline.wire.address import Address
from feedline.wire.retry import Backoff
from feedline.wire.rpc import DIRECT_CHANNEL

_CALL_SECONDS = 30.0
_PASSING_FAULTS = {grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.ABORTED, grpc.StatusCode.CANCELLED}
_FOREIGN = {grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.UNAUTHENTICATED}
_CHANNEL_OPTIONS = [
    *DIRECT_CHANNEL,
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # A restarted server is found soon, also at a new IP address.
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
]

Response = TypeVar("Response", bound=Message)


class _Connection:
    """Any thread may call, and `close` cancels the calls of all."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._channel = grpc.insecure_channel(f"dns:///{address}", _CHANNEL_OPTIONS)
        self._method = functools.cache(self._channel.unary_unary)

    def close(self) -> None:
        self._channel.close()

    def _exchange(self, path: str, request: Message, timeout: float | None) -> bytes:
        """Raises `UnavailableError` for what may pass, and gRPC's own error for the rest."""
        try:
            method: Any = self._method(path)
            answer: bytes = method(request.SerializeToString(), timeout=timeout)
        except ValueError:
            raise UnavailableError(f"the connection to {self.address} is closed") from None
        except grpc.RpcError as error:
            if error.code() in _PASSING_FAULTS or (
                timeout and error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
            ):
                raise UnavailableError(f"{self.address} is unavailable ({error.details()})") from None
            raise
        return answer


class StockDispatcher(_Connection):
    def call(
        self, method: str, request: Message, response: type[Response], timeout: float = _CALL_SECONDS
    ) -> Response:
        try:
            return fields.parse(response, self._exchange(f"/{DISPATCHER_NAME}/{method}", request, timeout))
        except grpc.RpcError as error:
            raise self._refusal(error.code(), error.details()) from None

    def insist(
        self, method: str, request: Message, response: type[Response], timeout: float | None
    ) -> Response:
        """Tries again until `timeout`."""
        deadline, backoff = time.monotonic() + (timeout or math.inf), Backoff()
        while True:
            try:
                return self.call(method, request, response, min(_CALL_SECONDS, timeout or math.inf))
            except UnavailableError as error:
                if time.monotonic() >= deadline:
                    raise ServiceTimeoutError(
                        f"gave up after {timeout:g} s: the dispatcher at {error}"
                    ) from None
            time.sleep(backoff.next_delay())

    def _refusal(self, code: grpc.StatusCode, details: str | None) -> FeedlineError:
        if code in _FOREIGN:
            return ProtocolError(
                f"{self.address} does not answer as a tf.data dispatcher ({code.name}: {details})"
            )
        kind = UnknownIdError if code == grpc.StatusCode.NOT_FOUND else RefusedError
        return kind(f"the dispatcher at {self.address} refuses: {details}")


class StockWorker(_Connection):
    def get_element(self, task_id: int) -> bytes:
        """Has no deadline, since an answer that is given up on is an element lost."""
        try:
            return self._exchange(
                f"/{WORKER_NAME}/GetElement", ElementRequest(task_id=task_id, allow_skip=True), None
            )
        except grpc.RpcError as error:
            raise PipelineError(
                f"the dataset failed on the worker at {self.address} ({error.code().name}): {error.details()}"
            ) from None
