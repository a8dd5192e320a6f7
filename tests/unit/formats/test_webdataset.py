import io
import subprocess

import numpy as np
import pytest

import feedline as fl
from tests.support.files import image_of, read_all, tar_of


def npy_of(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def test_members_are_grouped_by_stem_and_strays_are_left_out(write):
    names = ["__meta__/a.b", "v1.0/a.JPG", "v1.0/._a.JPG", "v1.0/a.seg.png", "README", ".DS_Store", "é.txt"]
    assert read_all(fl.read_webdataset(write("A.TAR", tar_of((name, b"x") for name in names)).parent)) == [
        {"__key__": "v1.0/a", "jpg": b"x", "seg.png": b"x"},
        {"__key__": "é", "txt": b"x"},
    ]


@pytest.mark.parametrize("format", ["gnu", "posix", "ustar"])
def test_what_the_tar_command_writes_is_read_and_a_link_is_not_passed_over(tmp_path, write, format):
    stem = f"in/{'d' * 90}/{'f' * 60}"
    write(f"{stem}.txt", "text")
    command = ["tar", "--create", "--sort=name", f"--format={format}", "--file=a.tar", "in"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert read_all(fl.read_webdataset(tmp_path)) == [{"__key__": stem, "txt": b"text"}]
    (tmp_path / "in/z.txt").symlink_to("elsewhere")
    subprocess.run(command, cwd=tmp_path, check=True)
    with pytest.raises(fl.BadRecordError, match=r"in/z\.txt is a link"):
        read_all(fl.read_webdataset(tmp_path))


def test_decoding_goes_by_extension(write):
    pixels, array = np.full((2, 3, 3), 9, np.uint8), np.asfortranarray(np.arange(6).reshape(2, 3))
    members = {"png": image_of(pixels), "cls": b"3\n", "txt": b"hi", "json": b"[1]", "npy": npy_of(array)}
    path = write("a.tar", tar_of((f"k.{name}", data) for name, data in {**members, "pkl": b"."}.items()))
    np.testing.assert_equal(
        read_all(fl.read_webdataset(path, decode=True)),
        [{"__key__": "k", "png": pixels, "cls": 3, "txt": "hi", "json": [1], "npy": array, "pkl": b"."}],
    )


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ([("k.txt", b"a"), ("k.TXT", b"b")], "k.txt is in the archive twice"),
        ([("k.jpg", b"nothing")], "k.jpg: not an image"),
        ([("k.cls", b"cat")], "k.cls: invalid literal"),
        ([("k.npy", npy_of(np.array([{}])))], "k.npy: .*pickled"),
    ],
)
def test_a_bad_member_makes_a_bad_record(write, members, reason):
    with pytest.raises(fl.BadRecordError, match=reason):
        read_all(fl.read_webdataset(write("a.tar", tar_of(members)), decode=True))
