"""The headless Service that gives the hosts their DNS names."""

from feedline.tpu import PORTS
from feedline_operator.api.kinds import SERVICE, Manifest
from feedline_operator.api.tpujob import TPUJob
from feedline_operator.objects.metadata import child, selector
from feedline_operator.tpujob.hosts import TRAINER, subdomain


def build_service(job: TPUJob) -> Manifest:
    return child(
        job,
        SERVICE,
        subdomain(job),
        TRAINER,
        spec={
            "clusterIP": "None",
            # Hosts must find each other before any of them is ready.
            "publishNotReadyAddresses": True,
            "selector": selector(job, TRAINER),
            "ports": [{"name": "peers", "port": PORTS[job.spec.framework]}],
        },
    )
