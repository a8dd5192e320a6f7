"""What the operator tells Prometheus about itself."""

from importlib.metadata import version

from prometheus_client import Counter, Gauge, Histogram, Info, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]

Info("feedline_operator_build", "The operator's version").info({"version": version("feedline")})
LEADER = Gauge("feedline_operator_leader", "1 on the replica that holds the Lease")
WATCHING = Gauge("feedline_operator_watching", "1 while every watch delivers")
WATCH_FAILURES = Counter("feedline_operator_watch_failures", "Attempts to open a watch that failed")
PASSES = Counter("feedline_operator_passes", "Passes over a resource", ["kind", "result"])
PASS_SECONDS = Histogram("feedline_operator_pass_seconds", "How long a pass takes", ["kind"])
QUEUED = Gauge("feedline_operator_queued", "Resources that wait for a pass", ["kind"])
CONDITIONS = Gauge(
    "feedline_operator_conditions", "Resources with a condition", ["kind", "type", "status", "reason"]
)
EVENTS = Counter("feedline_operator_events", "Transitions that were announced", ["kind", "reason"])
REQUESTS = Counter(
    "feedline_operator_api_requests",
    "Requests to the API server, watches aside",
    ["method", "resource", "code"],
)
