"""Other libraries' datasets, as their users write them. Each has the ids 0 to 59."""

import random

import datasets
import grain
import torch

import feedline as fl

COUNT = 60


class MapStyle(torch.utils.data.Dataset):
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return {"id": index, "noise": torch.rand(2)}


class Iterable(torch.utils.data.IterableDataset):
    """It keeps its place in itself, has a length, and shuffles with a global generator."""

    def __len__(self):
        return COUNT

    def __iter__(self):
        self.left = random.sample(range(COUNT), COUNT)
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return {"id": self.left.pop(), "noise": torch.rand(2)}


def table():
    return datasets.Dataset.from_dict({"id": range(COUNT), "text": [f"row {n}" for n in range(COUNT)]})


def with_length(row):
    return {"length": len(row["text"])}


def grain_rows():
    return grain.MapDataset.range(COUNT).shuffle(seed=1).map(lambda index: {"id": index})


DATASETS = {
    "torch map-style": MapStyle,
    "torch subset": lambda: torch.utils.data.Subset(MapStyle(), range(COUNT)),
    "torch iterable": Iterable,
    "grain source": lambda: grain.sources.RangeDataSource(0, COUNT, 1),
    "grain map": grain_rows,
    "grain iterable": lambda: grain_rows().to_iter_dataset(
        grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    ),
    "hugging face": table,
    "hugging face as torch": lambda: table().with_format("torch"),
    "hugging face streaming": lambda: table().to_iterable_dataset(num_shards=3).map(with_length),
    "hugging face shuffled": lambda: table().to_iterable_dataset(num_shards=6).shuffle(seed=1, buffer_size=8),
    "hugging face cut short": lambda: (
        datasets.concatenate_datasets([table(), table()]).to_iterable_dataset(num_shards=4).take(COUNT)
    ),
}


def as_it_is(*, kind, pure=False):
    pipeline = fl.source(DATASETS[kind](), pure=pure).map(
        lambda row: row if isinstance(row, dict) else {"id": row}
    )
    return pipeline.shuffle().batch(8, tail="pad", lanes=4)
