import json
from pathlib import Path

from tests.golden import files


def test_files_are_split_and_recognized_as_in_every_release(tmp_path):
    assert files.observed(tmp_path) == json.loads(Path(files.__file__).with_name("files-v1.json").read_text())
