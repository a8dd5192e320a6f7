"""The file readers beside PyTorch's DataLoader and bare pyarrow, and what ten times the data costs them."""

import argparse
import functools
import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import feedline as fl
from benchmarks import harness, images

JPEG_TARGET, PARQUET_TARGET = 1.0, 0.5
JPEG_BATCH, PARQUET_BATCH, TEXT_BATCH = 64, 8192, 256


def write_tars(folder: Path, shards: int, count: int) -> None:
    jpegs = images.jpegs()
    for shard in range(shards):
        with tarfile.open(folder / f"{shard:04}.tar", "w") as archive:
            for index in range(count):
                for extension, data in (("jpg", jpegs[index % len(jpegs)]), ("cls", b"%d" % index)):
                    member = tarfile.TarInfo(f"{shard}-{index}.{extension}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


def write_tables(folder: Path, shards: int, rows: int) -> None:
    rng = np.random.default_rng(0)
    for shard in range(shards):
        columns = {
            "id": np.arange(shard * rows, (shard + 1) * rows),
            **{f"x{index}": rng.random(rows, np.float32) for index in range(8)},
            "embedding": pa.FixedSizeListArray.from_arrays(rng.random(rows * 32, np.float32), 32),
        }
        pq.write_table(pa.table(columns), folder / f"{shard:04}.parquet", row_group_size=65_536)


def write_lines(folder: Path, shards: int, lines: int) -> None:
    for shard in range(shards):
        ids = range(shard * lines, (shard + 1) * lines)
        text = "".join(json.dumps({"id": number, "text": "word " * 100}) + "\n" for number in ids)
        (folder / f"{shard:04}.jsonl").write_text(text)


def augment(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    return {"image": images.crop_and_flip(sample["jpg"], rng), "label": int(sample["cls"])}


def photos(*, root: str) -> fl.Pipeline:
    return fl.read_webdataset(root).shuffle().random_map(augment).batch(JPEG_BATCH)


def epoch_rate(batches: Callable[[], Iterable[Any]], field: str, expected: int) -> float:
    """Rows a second over a whole epoch, its start included."""
    began = time.perf_counter()
    rows = sum(len(batch[field]) for batch in batches())
    if rows != expected:
        raise RuntimeError(f"an epoch gave {rows} rows of {expected}")
    return rows / (time.perf_counter() - began)


def one_epoch(pipeline: str | fl.Pipeline, **options: Any) -> Iterator[Any]:
    """A loader that stayed open would fetch its next epoch while the other side is being timed."""
    with fl.Loader(pipeline, **options) as loader:
        yield from loader


def compare(
    name: str, theirs: harness.Measurement, ours: harness.Measurement, rounds: int, target: float
) -> list[str]:
    harness.interleave({"theirs": theirs, "ours": ours}, 1)
    rates = harness.interleave({"theirs": theirs, "ours": ours}, rounds)
    ratios = harness.ratios(rates["ours"], rates["theirs"])
    met = harness.verdict(statistics.median(ratios) >= target, f"{target:g}")
    return [name, *(harness.spread(rates[side], ",.0f") for side in rates), harness.spread(ratios), met]


def jpeg_row(folder: Path, scale: float, rounds: int) -> list[str]:
    import torch
    import webdataset

    workers = len(os.sched_getaffinity(0))
    shards, count = 8 * workers, max(8, int(512 * scale))
    write_tars(folder, shards, count)
    rng = np.random.default_rng(0)
    dataset = webdataset.WebDataset(sorted(map(str, folder.iterdir())), shardshuffle=shards)
    dataset = dataset.shuffle(1000).map(lambda sample: augment(sample, rng))
    theirs = torch.utils.data.DataLoader(dataset, JPEG_BATCH, num_workers=workers, persistent_workers=True)
    # Their workers are forked before any thread of gRPC exists.
    iter(theirs)
    with fl.LocalService({"photos": "benchmarks.files:photos"}, workers) as service:
        ours = functools.partial(one_epoch, "photos", service=service.address, params={"root": str(folder)})
        return compare(
            f"JPEG from tar, crop and flip, {workers} workers; `DataLoader` over WebDataset",
            lambda: epoch_rate(lambda: theirs, "label", shards * count),
            lambda: epoch_rate(ours, "label", shards * count),
            rounds,
            JPEG_TARGET,
        )


def bare_pyarrow(folder: Path) -> Iterator[dict[str, np.ndarray]]:
    def to_numpy(column: Any) -> np.ndarray:
        is_list = pa.types.is_fixed_size_list(column.type)
        return column.flatten().to_numpy().reshape(len(column), -1) if is_list else column.to_numpy()

    for path in sorted(folder.iterdir()):
        for batch in pq.ParquetFile(path).iter_batches(PARQUET_BATCH, use_threads=False):
            yield dict(zip(batch.schema.names, map(to_numpy, batch.columns), strict=True))


def parquet_rows(folder: Path, scale: float, rounds: int) -> Iterator[list[str]]:
    shards, rows = 16, int(524_288 * scale)
    write_tables(folder, shards, rows)
    theirs = functools.partial(epoch_rate, lambda: bare_pyarrow(folder), "id", shards * rows)
    for lanes in (1, 64):
        epoch = functools.partial(one_epoch, fl.read_parquet(folder).batch(PARQUET_BATCH, lanes=lanes))
        ours = functools.partial(epoch_rate, epoch, "id", shards * rows)
        name = f"Parquet to NumPy, batches of {PARQUET_BATCH}, `lanes={lanes}`, one core; bare pyarrow"
        yield compare(name, theirs, ours, rounds, PARQUET_TARGET)


def speed_rows(scale: float, rounds: int) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        yield jpeg_row(Path(folder), scale, rounds)
    with tempfile.TemporaryDirectory() as folder:
        yield from parquet_rows(Path(folder), scale, rounds)


def measure_growth(root: str, records: int) -> None:
    """Runs in a process of its own, for its peak memory."""
    pipeline = fl.read_jsonl(root).shuffle().batch(TEXT_BATCH)
    steps = records // TEXT_BATCH
    states, began = [], time.perf_counter()
    with fl.Loader(pipeline) as loader:
        for index, _ in enumerate(loader):
            if index in (steps // 10, steps * 9 // 10):
                states.append(loader.state_dict())
    seconds = time.perf_counter() - began
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)

    def resume(state: dict[str, Any]) -> float:
        began = time.perf_counter()
        with fl.Loader(pipeline) as loader:
            loader.load_state_dict(state)
            next(iter(loader))
            return time.perf_counter() - began

    resumes = [min(resume(state) for _ in range(3)) for state in states]
    print(json.dumps([int(peak.split()[1]) / 1000, seconds, *resumes]))


def growth_rows(scale: float) -> Iterator[list[str]]:
    lines = int(2000 * scale)
    for shards in (100, 1000):
        with tempfile.TemporaryDirectory() as folder:
            write_lines(Path(folder), shards, lines)
            program = f"import benchmarks.files as files; files.measure_growth({folder!r}, {shards * lines})"
            megabytes, *seconds = json.loads(subprocess.check_output([sys.executable, "-c", program]))
        yield [f"{shards} of {lines} lines", f"{megabytes:.0f}", *(f"{each:.2f}" for each in seconds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="of each file's size")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    columns = ["Work, and what Feedline is beside", "Their rows/s", "Feedline's", "Ratio", "Target"]
    harness.print_table("Reading files", columns, speed_rows(options.scale, options.rounds))
    columns = ["Shards", "Peak MB", "Epoch, s", "Resume at 10%, s", "Resume at 90%, s"]
    harness.print_table("Ten times the data, as shuffled JSON Lines", columns, growth_rows(options.scale))


if __name__ == "__main__":
    main()
