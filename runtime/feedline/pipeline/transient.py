"""Tells a failure of storage or the network from a bad record, and tries again after one."""

import errno
import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

log = logging.getLogger("feedline")

T = TypeVar("T")

_ATTEMPTS = 6
_FIRST_DELAY_SECONDS = 0.1
_ERRNOS = frozenset({errno.EAGAIN, errno.EBUSY, errno.EIO, errno.ESTALE, errno.ENETDOWN, errno.ENETUNREACH})
# Not the global generator, which belongs to the record at hand.
_jitter = random.Random()


def is_transient(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    return isinstance(error, OSError) and error.errno in _ERRNOS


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
