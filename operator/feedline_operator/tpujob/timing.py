"""A job's clocks: its back-off, its deadline and its time to live."""

from datetime import datetime, timedelta

from feedline_operator.api.tpujob import MAX_BACKOFF_SECONDS, TPUJob
from feedline_operator.api.tpujob_status import Launch, TPUJobStatus

_HEALTHY_RUN = timedelta(minutes=10)


def next_backoff(job: TPUJob, launch: Launch, now: datetime) -> int:
    first, last = job.spec.backoff_seconds, job.status.backoff_seconds
    if not first or last is None or (launch.stop_time or now) - launch.time >= _HEALTHY_RUN:
        return first
    return min(max(2 * last, first), MAX_BACKOFF_SECONDS)


def is_backing_off(job: TPUJob, now: datetime) -> bool:
    return job.status.restart_time is not None and now < job.status.restart_time


def is_overdue(job: TPUJob, now: datetime) -> bool:
    deadline = _after(job.status.start_time, job.spec.active_deadline_seconds)
    return deadline is not None and now >= deadline and not job.spec.suspend


def has_expired(job: TPUJob, now: datetime) -> bool:
    expiry = _after(job.status.completion_time, job.spec.ttl_seconds_after_finished)
    return expiry is not None and now >= expiry


def seconds_to_next_alarm(job: TPUJob, status: TPUJobStatus, now: datetime) -> float | None:
    if status.completion_time:
        alarms = [_after(status.completion_time, job.spec.ttl_seconds_after_finished)]
    else:
        alarms = [status.restart_time, _after(status.start_time, job.spec.active_deadline_seconds)]
    return min(((alarm - now).total_seconds() for alarm in alarms if alarm and alarm > now), default=None)


def _after(start: datetime | None, seconds: int | None) -> datetime | None:
    return None if start is None or seconds is None else start + timedelta(seconds=seconds)
