"""Sums the record ids of an epoch over all hosts."""

import jax
from jax.experimental import multihost_utils

import feedline as fl

jax.distributed.initialize()
with fl.Loader("train") as loader:
    mine = sum(int(batch["id"].sum()) for batch in loader)
total = int(multihost_utils.process_allgather(mine).sum())
print(f"rank {jax.process_index()} of {jax.process_count()}: {mine} of {total}")
