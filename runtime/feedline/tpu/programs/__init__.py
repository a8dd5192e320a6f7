"""Programs that run in a trainer's own image, through `python -c`.

That image need not have Feedline, so they import none of it, and they keep to what Python 3.8 has.
"""

from importlib.resources import files
from typing import Literal


def program_source(name: Literal["muster", "tensorflow_server"]) -> str:
    return files(__name__).joinpath(f"{name}.py").read_text(encoding="utf-8")
