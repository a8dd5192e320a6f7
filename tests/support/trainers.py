import threading
import time
from contextlib import contextmanager

import feedline as fl


@contextmanager
def training(service, step_seconds=0.0, name="train", **options):
    """A trainer that keeps reading, on a thread."""
    stop, started, errors = threading.Event(), threading.Event(), []

    def train():
        try:
            for _ in loader:
                started.set()
                if stop.is_set():
                    return
                time.sleep(step_seconds)
        except fl.FeedlineError as error:
            errors.append(error)
            started.set()

    with fl.Loader(name, service=service, repeat=True, timeout=60, **options) as loader:
        thread = threading.Thread(target=train, daemon=True)
        thread.start()
        started.wait()
        try:
            yield loader
            assert not errors
        finally:
            stop.set()
    thread.join()
