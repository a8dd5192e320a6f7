"""The examples of docs/reference/tfdata.md, as they are written."""

import re

from tests.support.servers import ROOT

EXAMPLES = re.findall(
    r"```python\n# (Path .*?)\n(.*?)```", (ROOT / "docs/reference/tfdata.md").read_text(), re.DOTALL
)


def run_example(title, address, monkeypatch):
    monkeypatch.setenv("FEEDLINE_SERVICE", address)
    exec(dict(EXAMPLES)[title], {})
