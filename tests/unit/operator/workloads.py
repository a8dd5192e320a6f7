"""A DataService's workloads, as a first pass builds them."""

from feedline_operator.dataservice.defaults import choose_defaults
from feedline_operator.dataservice.workloads import build_dispatcher, build_workers
from tests.unit.operator.resources import CONFIG


def dispatcher_of(service, config=CONFIG):
    return build_dispatcher(service, choose_defaults(service, config))


def workers_of(service, code_copy=None, config=CONFIG):
    return build_workers(service, choose_defaults(service, config), service.spec.workers.replicas, code_copy)
