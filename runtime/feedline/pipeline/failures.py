"""Turns what user code raises into errors that say where it happened."""

import traceback

from feedline.errors import BadRecordError, DataError, DeviceError, PipelineError
from feedline.pipeline.nest import FieldError
from feedline.pipeline.transient import is_transient

# A stray sys.exit() in a stage must not end the worker.
USER_FAILURES = (Exception, SystemExit)

# These say nothing about the record, and might not happen on another run.
_NOT_THE_RECORDS_FAULT = (DataError, DeviceError, ImportError, MemoryError, PermissionError, SystemExit)


def describe(error: BaseException) -> str:
    ours = isinstance(error, FieldError | DeviceError | BadRecordError | DataError)
    return str(error) if ours else f"{type(error).__name__}: {error}"


def blames_record(error: BaseException) -> bool:
    """Whether a stage that skips bad records may skip for this error."""
    return not (isinstance(error, _NOT_THE_RECORDS_FAULT) or is_transient(error))


def stage_failure(
    error: BaseException, stage: str | None, record: int | None = None, where: str | None = None
) -> PipelineError:
    reason = describe(error) + (f" ({where})" if where else "")
    return PipelineError(reason, stage, record, "".join(traceback.format_exception(error)))
