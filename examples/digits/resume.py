"""Trains the digits network with checkpoints. However often it is interrupted, it ends with the same weights.

Run it with `feedline local --pipeline train=pipelines:train --hosts 2 -- python resume.py /tmp/digits.npz`,
or apply resume.yaml.
"""

import argparse
import hashlib
import json
import os
import time
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from train import initial_weights, say, train_step

import feedline as fl

HostWeights = list[tuple[np.ndarray, np.ndarray]]


def save(path: Path, weights: HostWeights, loader: fl.Loader, step: int) -> None:
    """The weights and the loader's state go into one file, which appears whole or not at all."""
    draft = path.with_suffix(".draft")
    with draft.open("wb") as file:
        np.savez(file, *jax.tree.leaves(weights), loader=json.dumps(loader.state_dict()), step=step)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def restore(path: Path, loader: fl.Loader) -> tuple[HostWeights, int]:
    if not path.exists():
        return initial_weights(), 0
    leaves, layout = jax.tree.flatten(initial_weights())
    with np.load(path) as saved:
        loader.load_state_dict(json.loads(str(saved["loader"])))  # the first host's state serves every host
        return layout.unflatten([saved[f"arr_{index}"] for index in range(len(leaves))]), int(saved["step"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a file that every host can read")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    parser.add_argument("--step-seconds", type=float, default=0, help="stretch each step")
    options = parser.parse_args()

    jax.distributed.initialize()
    mesh = Mesh(np.array(jax.devices()), ("data",))
    by_rows, everywhere = NamedSharding(mesh, PartitionSpec("data")), NamedSharding(mesh, PartitionSpec())

    with fl.Loader("train", seed=0) as loader:
        restored, step = restore(options.checkpoint, loader)
        weights = jax.device_put(restored, everywhere)
        attempt = os.environ.get("FEEDLINE_ATTEMPT", "0")
        say(f"attempt {attempt} starts at step {step}, with {len(loader)} steps in an epoch")
        while (epoch := loader.epoch) < options.epochs:
            for batch in loader:
                global_batch = jax.make_array_from_process_local_data(by_rows, batch)
                weights, loss = train_step(weights, global_batch, 0.3 * (1 - epoch / options.epochs))
                step += 1
                if step % options.save_every == 0 and jax.process_index() == 0:
                    save(options.checkpoint, jax.device_get(weights), loader, step)
                    say(f"saved step {step}  loss {float(loss):.3f}")
                time.sleep(options.step_seconds)

    digest = hashlib.sha256(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(jax.device_get(weights))))
    say(f"weights after step {step}: {digest.hexdigest()}")


if __name__ == "__main__":
    main()
