"""Which copy of a tool `hack/tools` chooses, with a stand-in for micromamba."""

import shutil
import subprocess

import pytest

MICROMAMBA = """
prefix=$5 package=$8
mkdir -p "$prefix/bin" "$prefix/conda-meta"
touch "$prefix/conda-meta/${package/=/-}-0.json"
install /dev/null "$prefix/bin/kind"
echo fetched >&2
"""


@pytest.fixture
def tools(pytestconfig, tmp_path):
    """Runs a copy of the script, where PATH has its own kind and the scripts given."""
    for folder in ("hack", "bin"):
        (tmp_path / folder).mkdir()
    script = shutil.copy(pytestconfig.rootpath / "hack/tools", tmp_path / "hack")
    for program in ("bash", "dirname", "install", "ln", "mkdir", "touch"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))

    def run(**scripts):
        for name, text in {"kind": "", **scripts}.items():
            (tmp_path / "bin" / name).write_text(f"#!/usr/bin/env bash\n{text}")
            (tmp_path / "bin" / name).chmod(0o755)
        environment = {"PATH": str(tmp_path / "bin")}
        return subprocess.run([script, "kind"], env=environment, capture_output=True, text=True, check=True)

    return run


def test_the_pinned_tool_is_fetched_once_although_another_is_on_the_path(tools):
    first = tools(micromamba=MICROMAMBA)
    assert shutil.which("kind", path=first.stdout.strip())
    assert tools(micromamba=MICROMAMBA).stderr == ""


def test_without_micromamba_the_path_serves_with_a_warning(tools):
    assert "using the kind on PATH" in tools().stderr
