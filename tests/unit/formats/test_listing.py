import os
import shutil
import subprocess
import sys

import fsspec
import pytest

import feedline as fl
from feedline.formats.listing import expand_braces
from feedline.pipeline.fingerprint import differences
from tests.support import files
from tests.support.files import id_of, read_all, reader, shards_of, write_shards


def ids(paths):
    return list(map(id_of, read_all(fl.read_jsonl(paths))))


def test_braces_expand_as_in_a_shell():
    assert expand_braces("a{08..10}{x,}") == ["a08x", "a08", "a09x", "a09", "a10x", "a10"]
    assert expand_braces("{10..9}{only}") == ["10{only}", "9{only}"]
    with pytest.raises(fl.ConfigError, match="more than 1000000 names"):
        expand_braces("{0..99999}{0..99999999999}")


@pytest.mark.parametrize("scheme", ["", "file://", "memory://"])
def test_every_way_to_name_files_gives_them_in_a_stable_order(tmp_path, write, scheme):
    for number, name in reversed(list(enumerate(["0.jsonl", "1.JSONL", "2.jsonl", "sub/[3].ndjson"]))):
        write(name, f'{{"id": {number}}}')
    for stray in (".0.jsonl", "_SUCCESS", "_temporary/0.jsonl", ".cache/0.jsonl", "sub/README.md"):
        write(stray, "stray")
    if scheme == "memory://":
        for path in filter(os.path.isfile, tmp_path.rglob("*")):
            fsspec.filesystem("memory").pipe(str(path), path.read_bytes())
    root = f"{scheme}{tmp_path}"
    assert ids(root) == ids(f"{root}/") == [0, 1, 2, 3]
    assert ids(f"{root}/*") == [0, 1, 2]
    assert ids(f"{root}/**/*.jsonl") == [0, 2]
    assert ids([f"{root}/{{2,0}}.jsonl", f"{root}/sub/[3].ndjson"]) == [2, 0, 3]
    for paths, message in [
        (f"{root}/*.jsonl.gz", r"no file matches .*\*\.jsonl\.gz"),
        (f"{root}/{{0..1}}.jsonl", r"no file or folder .*1\.jsonl"),
        ([f"{root}/0.jsonl", root], "listed 2 times"),
    ]:
        with pytest.raises(fl.ConfigError, match=message):
            ids(paths)
    with pytest.raises(fl.ConfigError, match=r"no file of this format, only others such as .*0\.jsonl"):
        fl.read_csv(root)


@pytest.mark.parametrize("paths", [[], "", None, 3, [b"a"], "nowhere://a"])
def test_what_is_no_path_is_refused(paths):
    with pytest.raises(fl.ConfigError):
        fl.read_jsonl(paths)


def test_links_are_followed_but_not_round_and_a_broken_one_is_not_passed_over(tmp_path, write):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/linked").symlink_to(write("elsewhere/a.jsonl", '{"id": 7}').parent)
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    assert ids(tmp_path / "data") == [7]
    (tmp_path / "data/b.jsonl").symlink_to("gone")
    with pytest.raises(fl.ConfigError, match=r"b\.jsonl is a link to a file that is not there"):
        ids(tmp_path / "data")


@pytest.mark.parametrize("kind", files.WRITERS)
def test_a_fingerprint_survives_a_move_and_a_changed_file_is_caught(tmp_path, kind):
    here, there = write_shards(tmp_path / "here", kind, [5, 5]), tmp_path / "there"
    shutil.copytree(here, there, copy_function=shutil.copy)
    running = reader(kind)(here)
    before = shards_of(running).fingerprint()
    assert shards_of(reader(kind)(there)).fingerprint() == before

    first = here / f"0000.{kind}"
    written = first.stat().st_mtime_ns
    write_shards(here, kind, [5], text=lambda _: "y")
    os.utime(first, ns=(written + 10**9,) * 2)
    assert differences(before, shards_of(reader(kind)(here)).fingerprint()).startswith("file contents was")
    with pytest.raises(fl.DataError, match=rf"0000\.{kind} has changed .* written again"):
        read_all(running)
    write_shards(here, kind, [50])
    with pytest.raises(fl.DataError, match=r"had \d+ bytes and now has"):
        read_all(running)
    first.unlink()
    with pytest.raises(fl.DataError, match="it is gone"):
        read_all(running)


def test_libraries_load_only_when_needed_and_a_missing_one_names_its_extra(write):
    program = """
import sys
import feedline as fl
readers = [getattr(fl, name) for name in fl.__all__ if name.startswith("read_")]
fl.read_jsonl(sys.argv[1])
print(len(readers), {"pyarrow", "fsspec", "PIL", "tensorflow"} & set(sys.modules))
sys.modules.update(pyarrow=None, PIL=None, s3fs=None)
for read, path in ((fl.read_parquet, "a"), (fl.read_images, "a"), (fl.read_csv, "s3://a/b")):
    try:
        read(path)
    except fl.ConfigError as error:
        print(str(error).split()[-1])
"""
    output = subprocess.check_output([sys.executable, "-c", program, write("a.jsonl", "{}")], text=True)
    assert output.splitlines() == ["7 set()", "'.[parquet]'", "'.[images]'", "'.[s3]'"]
