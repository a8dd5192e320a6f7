"""A coordinator. It gives each host half of an epoch's record ids, and the hosts sum them together."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

import feedline as fl
from feedline.tpu import Resolver

ours = Resolver.from_environment()
stock = tf.distribute.cluster_resolver.TPUClusterResolver(job_name=os.environ["FEEDLINE_JOB_NAME"])
assert (stock.master(), stock.get_job_name()) == (ours.master, ours.job_name)
assert stock.cluster_spec().as_dict() == ours.cluster_spec
tf.config.experimental_connect_to_cluster(stock)
devices = [ours.host_device(host) for host in range(len(ours.hosts))]

with fl.Loader("train") as loader:
    ids = np.concatenate([batch["id"] for batch in loader])


def on_host(device, part):
    with tf.device(device):
        hostname = tf.io.read_file("/etc/hostname").numpy().decode().strip()
        total = tf.raw_ops.CollectiveReduceV2(
            input=tf.reduce_sum(part),
            group_size=len(devices),
            group_key=1,
            instance_key=1,
            ordering_token=[],
            merge_op="Add",
            final_op="Id",
            timeout_seconds=60,
        )
    return hostname, int(total)


# Each call waits for the others.
with ThreadPoolExecutor(len(devices)) as pool:
    hostnames, totals = zip(*pool.map(on_host, devices, np.split(ids, len(devices))), strict=True)
print(json.dumps({"hostnames": dict(zip(devices, hostnames, strict=True)), "totals": totals}))
