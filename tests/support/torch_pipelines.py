"""Imports PyTorch only inside a stage, as some datasets do."""

import feedline as fl


def jitter(index):
    import torch

    noise = torch.rand(3, requires_grad=True) + index
    return {"id": index, "noise": noise, "half": noise.bfloat16()}


def jittered():
    return fl.source(range(40)).shuffle().map(jitter).batch(4)
