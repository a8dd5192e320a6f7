"""Lends this host's devices to a TensorFlow coordinator, until it is stopped."""

import argparse
import importlib
import importlib.util
import os
import signal


def point_tensorflow_at_the_chips(host: str) -> None:
    os.environ.setdefault("TPU_HOSTNAME_OVERRIDE", host)
    libtpu = importlib.util.find_spec("libtpu")
    if libtpu and libtpu.origin:
        library = os.path.join(os.path.dirname(libtpu.origin), "libtpu.so")
        os.environ.setdefault("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", library)
        os.environ.setdefault("NEXT_PLUGGABLE_DEVICE_USE_C_API", "true")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--ports", required=True, help="one for all hosts, or one for each, joined by commas")
    parser.add_argument("--tpu", action="store_true")
    options = parser.parse_args()
    # A server cannot be shut down, and a container's first process gets only the signals that it handles.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    job, task = os.environ["FEEDLINE_JOB_NAME"], int(os.environ["TPU_WORKER_ID"])
    hosts, ports = os.environ["TPU_WORKER_HOSTNAMES"].split(","), options.ports.split(",")
    cluster = {job: [f"{host}:{ports[index % len(ports)]}" for index, host in enumerate(hosts)]}
    if options.tpu:
        point_tensorflow_at_the_chips(hosts[task])
    tensorflow = importlib.import_module("tensorflow")
    config = tensorflow.compat.v1.ConfigProto()
    config.experimental.collective_group_leader = f"/job:{job}/replica:0/task:0"
    server = tensorflow.distribute.Server(cluster, job, task, protocol="grpc", config=config)
    print(f"serving at {server.target}", flush=True)
    while True:
        signal.pause()


if __name__ == "__main__":
    main()
