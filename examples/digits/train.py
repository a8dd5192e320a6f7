"""Trains a small network on every host of a job, and then checks what the hosts really received.

Run it with `feedline local --pipeline train=pipelines:train --hosts 2 -- python train.py`, or as a TPUJob.
"""

import argparse
import sys
import time
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from pipelines import Digits

import feedline as fl

LAYERS = (64, 128, 128, 10)

Weights = list[tuple[jax.Array, jax.Array]]
Batch = dict[str, jax.Array]


def initial_weights() -> list[tuple[np.ndarray, np.ndarray]]:
    rng = np.random.default_rng(0)
    return [
        (
            rng.normal(0, (2 / inputs) ** 0.5, (inputs, outputs)).astype(np.float32),
            np.zeros(outputs, np.float32),
        )
        for inputs, outputs in pairwise(LAYERS)
    ]


def predict(weights: Weights, images: jax.Array) -> jax.Array:
    activations = images.reshape(len(images), -1)
    for kernel, bias in weights[:-1]:
        activations = jax.nn.relu(activations @ kernel + bias)
    kernel, bias = weights[-1]
    return activations @ kernel + bias


def loss_of(weights: Weights, batch: Batch) -> jax.Array:
    log_odds = jax.nn.log_softmax(predict(weights, batch["image"]))
    losses = -jnp.sum(log_odds * jax.nn.one_hot(batch["label"], LAYERS[-1]), axis=1)
    return jnp.mean(losses, where=batch["valid"])


@jax.jit
def train_step(weights: Weights, batch: Batch, rate: float) -> tuple[Weights, jax.Array]:
    loss, gradients = jax.value_and_grad(loss_of)(weights, batch)
    return jax.tree.map(lambda weight, gradient: weight - rate * gradient, weights, gradients), loss


def say(message: str) -> None:
    if jax.process_index() == 0:
        print(message, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument(
        "--step-seconds", type=float, default=0, help="stretch each step, as a real model would"
    )
    options = parser.parse_args()

    jax.distributed.initialize()
    mesh = Mesh(np.array(jax.devices()), ("data",))
    by_rows, everywhere = NamedSharding(mesh, PartitionSpec("data")), NamedSharding(mesh, PartitionSpec())
    weights = jax.device_put(initial_weights(), everywhere)
    seen = np.zeros((options.epochs, len(Digits())), np.int32)

    with fl.Loader("train", seed=0) as loader:
        while (epoch := loader.epoch) < options.epochs:
            losses = []
            for batch in loader:  # this host's rows of the global batch
                np.add.at(seen[epoch], batch["id"][batch["valid"]], 1)
                global_batch = jax.make_array_from_process_local_data(by_rows, batch)
                weights, loss = train_step(weights, global_batch, 0.3 * (1 - epoch / options.epochs))
                losses.append(float(loss))
                time.sleep(options.step_seconds)
            workers = loader.stats()["workers"]
            say(f"epoch {epoch + 1}/{options.epochs}  loss {np.mean(losses):.3f}  workers {workers}")

    test = Digits(test=True)
    guesses = np.argmax(predict(jax.device_get(weights), jnp.asarray(test.images)), axis=1)
    say(f"test accuracy: {np.mean(guesses == test.labels):.3f}")

    counts = multihost_utils.process_allgather(seen).sum(axis=0)
    lost, repeated = np.sum(counts == 0), np.sum(counts > 1)
    say(
        f"exactly once: {np.sum(counts == 1)} of {counts.size} ({counts.shape[1]} records in each of "
        f"{options.epochs} epochs, over {jax.process_count()} hosts); {lost} lost, {repeated} repeated"
    )
    return 1 if lost or repeated else 0


if __name__ == "__main__":
    sys.exit(main())
