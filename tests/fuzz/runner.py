"""Runs one target under atheris."""

import hashlib
import logging
import multiprocessing
import os
import random
import resource
import tempfile
import traceback
from pathlib import Path

from tests.fuzz.mutation import mutate_json
from tests.fuzz.target import FINDINGS

HANG_SECONDS = 10
LONGEST_INPUT = 8 << 10
MEMORY_CAP = 3 << 30


def fuzz(name, seconds, corpus):
    """In a process of its own, since libFuzzer ends that."""
    import atheris

    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    logging.disable(logging.WARNING)
    with atheris.instrument_imports(include=["feedline"], enable_loader_override=False):
        from tests.fuzz.targets import TARGETS

        target = TARGETS[name]
        seeds = target.seeds()
    for index, seed in enumerate(seeds):
        Path(corpus, str(index)).write_bytes(seed)
    seen = set()

    def check(data):
        try:
            target.check(data)
        except Exception as error:  # so that the first finding does not hide the others
            last = traceback.extract_tb(error.__traceback__)[-1]
            if (cause := (type(error), last.filename, last.lineno)) not in seen:
                seen.add(cause)
                traceback.print_exc(limit=-3)
                (FINDINGS / name / f"error-{hashlib.sha256(data).hexdigest()[:8]}").write_bytes(data)

    def mutate(data, most, seed):
        chance = random.Random(seed)
        changed = target.is_json and chance.random() < 0.9 and mutate_json(data, chance, atheris.Mutate)
        return changed if changed and len(changed) <= most else atheris.Mutate(data, most)

    flags = f"-max_total_time={seconds} -timeout={HANG_SECONDS} -max_len={LONGEST_INPUT} -len_control=0"
    output = ["-verbosity=0", "-print_final_stats=1", f"-artifact_prefix={FINDINGS / name}{os.sep}"]
    atheris.Setup([name, *flags.split(), *output, corpus], check, custom_mutator=mutate)
    atheris.Fuzz()


def run(name, seconds):
    """Returns whether the target is sound."""
    folder = FINDINGS / name
    folder.mkdir(parents=True, exist_ok=True)
    known = set(folder.iterdir())
    print(f"--- {name}", flush=True)
    with tempfile.TemporaryDirectory() as corpus:
        process = multiprocessing.get_context("spawn").Process(target=fuzz, args=(name, seconds, corpus))
        process.start()
        process.join()
    for path in (found := sorted(set(folder.iterdir()) - known)):
        print(f"found: {path}", flush=True)
    return not (found or process.exitcode)
