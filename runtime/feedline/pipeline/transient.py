"""Tells a failure of storage or the network from a bad record, and tries again after one."""

import errno
import itertools
import logging
import random
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

log = logging.getLogger("feedline")

T = TypeVar("T")

_ATTEMPTS = 6
_FIRST_DELAY_SECONDS = 0.1
_MAX_CAUSES = 8
_ERRNOS = frozenset(
    {
        *(errno.EAGAIN, errno.EBUSY, errno.EIO, errno.ESTALE, errno.ENOTCONN),
        *(errno.ENETDOWN, errno.ENETRESET, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH),
        # The process or the machine has run out of something, for now.
        *(errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EADDRNOTAVAIL),
    }
)
_RESOLVER_BUSY = -3  # EAI_AGAIN
_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
# S3 sends these with the status 400.
_S3_CODES = frozenset({"RequestTimeout", "Throttling", "ThrottlingException", "SlowDown"})
# By package and name, so that none of these libraries is imported.
_CLASSES = {
    "builtins": {"ConnectionError", "TimeoutError"},
    "aiohttp": {"ClientConnectionError", "ClientPayloadError"},
    "botocore": {"ConnectionError", "HTTPClientError", "IncompleteReadError", "ResponseParserError"},
    "gcsfs": {"ChecksumError"},
    "google": {"TransportError"},
    "http": {"IncompleteRead", "BadStatusLine"},
    "httpx": {"NetworkError", "TimeoutException", "RemoteProtocolError"},
    "requests": {"ConnectionError", "Timeout", "ChunkedEncodingError"},
    "ssl": {"SSLEOFError"},
    "urllib": {"ContentTooShortError"},
    "urllib3": {"ProtocolError", "TimeoutError"},
}
# Not the global generator, which belongs to the record at hand.
_jitter = random.Random()


def is_transient(error: BaseException) -> bool:
    """Also true of an error that was raised while handling a transient one, unless `from None`."""
    return any(map(_is_transient_itself, itertools.islice(_contexts(error), _MAX_CAUSES)))


def _contexts(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = None if error.__suppress_context__ else error.__context__


def _is_transient_itself(error: BaseException) -> bool:
    """Libraries wrap each other's errors, so the causes count too. A server's answer counts most."""
    chain = list(itertools.islice(_causes(error), _MAX_CAUSES))
    for each in chain:
        if (verdict := _by_answer(each)) is not None:
            return verdict
    return any(map(_by_class, chain))


def _causes(error: object) -> Iterator[BaseException]:
    while isinstance(error, BaseException):
        yield error
        error = error.__cause__ or getattr(error, "reason", None)


def _by_answer(error: BaseException) -> bool | None:
    if _is_a(error, {"ssl": {"SSLCertVerificationError"}}):
        return False
    response = getattr(error, "response", None)
    if isinstance(response, dict) and _is_a(error, {"botocore": {"ClientError"}}):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return status in _STATUSES or response.get("Error", {}).get("Code") in _S3_CODES
    if _is_a(error, {"aiohttp": {"ClientResponseError"}, "urllib": {"HTTPError"}}):
        return getattr(error, "status", None) in _STATUSES
    if _is_a(error, {"requests": {"HTTPError"}, "httpx": {"HTTPStatusError"}}):
        return getattr(response, "status_code", None) in _STATUSES
    if _is_a(error, {"gcsfs": {"HttpError"}, "google": {"GoogleAPICallError"}}):
        return getattr(error, "code", None) in _STATUSES
    return None


def _by_class(error: BaseException) -> bool:
    if _is_a(error, {"socket": {"gaierror"}}):
        return getattr(error, "errno", None) == _RESOLVER_BUSY
    return _is_a(error, _CLASSES) or (isinstance(error, OSError) and error.errno in _ERRNOS)


def _is_a(error: BaseException, classes: Mapping[str, set[str]]) -> bool:
    return any(
        base.__name__ in classes.get(base.__module__.partition(".")[0], ()) for base in type(error).__mro__
    )


def with_retries(action: Callable[[], T]) -> T:
    for attempt in range(_ATTEMPTS - 1):
        try:
            return action()
        except Exception as error:
            if not is_transient(error):
                raise
            log.warning("Feedline tries again after %s: %s", type(error).__name__, error)
        time.sleep(_FIRST_DELAY_SECONDS * 2**attempt * _jitter.uniform(0.5, 1))
    return action()
