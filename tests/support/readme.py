"""The README's code blocks, so that tests run what it says."""

import re

from tests.support.servers import ROOT

BLOCKS = re.findall(r"^```\w+\n(.*?)^```", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)


def block(opening):
    (found,) = [text for text in BLOCKS if text.startswith(opening)]
    return found


def write_files(folder, *names):
    for name in names:
        (folder / name).write_text(block(f"# {name}\n"))
