"""Sums the record ids of an epoch over all hosts."""

import torch
import torch.distributed as dist

import feedline as fl

dist.init_process_group("gloo")
with fl.Loader("train") as loader:
    mine = sum(int(batch["id"].sum()) for batch in loader)
total = torch.tensor(mine)
dist.all_reduce(total)
print(f"rank {dist.get_rank()} of {dist.get_world_size()}: {mine} of {int(total)}")
dist.destroy_process_group()
