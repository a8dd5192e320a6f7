"""Every error that Feedline raises. The class says whose fault it is, and so whether a retry can help."""


class FeedlineError(Exception):
    """The base of every Feedline error."""


class ConfigError(FeedlineError, ValueError):
    """An argument, a setting or a pipeline's definition cannot work."""


class StateError(FeedlineError, ValueError):
    """A saved loader state is malformed, or belongs to another order."""


class PipelineChangedError(FeedlineError):
    """The service's pipeline is no longer the one that this reader began with."""


class DeviceError(FeedlineError):
    """A device is missing, is out of memory, or cannot hold an array."""


class UnavailableError(FeedlineError):
    """A peer cannot be reached or cannot answer now. Trying again may help."""


class RefusedError(FeedlineError):
    """A server understood a request, and will not carry it out."""


class ServiceTimeoutError(FeedlineError, TimeoutError):
    """The service gave nothing within the reader's timeout."""


class ProtocolError(FeedlineError):
    """A peer sent bytes that break the wire protocol."""


class PipelineError(FeedlineError):
    """A stage of the pipeline failed.

    `record` is the index of the record in its source, and `None` for a stage that works on a whole
    batch. `traceback` is the text of the failure in the process that ran the stage.
    """

    def __init__(
        self, reason: str, stage: str | None = None, record: int | None = None, traceback: str = ""
    ) -> None:
        super().__init__(reason, stage, record, traceback)
        self.reason = reason
        self.stage = stage
        self.record = record
        self.traceback = traceback

    @property
    def summary(self) -> str:
        """The message without the traceback."""
        if self.stage is None:
            return self.reason
        where = "" if self.record is None else f" on record {self.record}"
        return f"stage {self.stage} failed{where}: {self.reason}"

    def __str__(self) -> str:
        # In process, Python prints the cause's traceback itself.
        return self.summary if self.__cause__ else f"{self.summary}\n\n{self.traceback}".rstrip()


class BadRecordError(FeedlineError, ValueError):
    """One record cannot be parsed, and those after it still can. `on_error="skip"` passes over it."""


class DataError(FeedlineError):
    """A file is truncated, has changed, or cannot be read on. This is never skipped."""


class WorkerCrashError(PipelineError):
    """A step killed every worker that tried to compute it."""
