import datetime
import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline.formats import row_groups
from feedline.formats.arrow_values import to_column
from feedline.pipeline.shards import Piece
from tests.support.files import parquet_of, read_all, records_of, shards_of

NOON = datetime.datetime(2020, 1, 2, 12, tzinfo=datetime.UTC)
I8, F32 = np.int8, np.float32
# An Arrow type, two values of it, and what they become.
KINDS = {
    "int": (pa.int8(), [1, 2], [I8(1), I8(2)]),
    "uint": (pa.uint64(), [2**64 - 1, 0], [np.uint64(2**64 - 1), np.uint64(0)]),
    "float": (pa.float32(), [0.5, float("nan")], [F32(0.5), F32("nan")]),
    "bool": (pa.bool_(), [True, False], [np.True_, np.False_]),
    "text": (pa.large_string(), ["é", ""], ["é", ""]),
    "binary": (pa.binary(2), [b"a\0", b"\0\0"], [b"a\0", b"\0\0"]),
    "category": (pa.dictionary(pa.int32(), pa.string()), ["a", "b"], ["a", "b"]),
    "decimal": (pa.decimal128(5, 2), [decimal.Decimal("1.10"), 0], ["1.10", "0.00"]),
    "moment": (pa.timestamp("ms", "Asia/Tokyo"), [NOON] * 2, [np.datetime64("2020-01-02T12", "ms")] * 2),
    "date": (pa.date32(), [NOON.date()] * 2, [np.datetime64("2020-01-02")] * 2),
    "time": (pa.time32("ms"), [datetime.time(0, 1)] * 2, [np.timedelta64(60_000, "ms")] * 2),
    "ragged": (pa.list_(pa.int8()), [[1, 2], []], [np.array([1, 2], I8), np.array([], I8)]),
    "holes": (pa.list_(pa.int8()), [[1, None], [3]], [[I8(1), None], np.array([3], I8)]),
    "words": (pa.list_(pa.string()), [["a"], []], [["a"], []]),
    "grid": (
        pa.list_(pa.list_(pa.int8())),
        [[[1], [2]], [[1], [2, 3]]],
        [np.array([[1], [2]], I8), [np.array([1], I8), np.array([2, 3], I8)]],
    ),
    "struct": (
        pa.struct({"a": pa.int8(), "b": pa.list_(pa.struct({"c": pa.string()}))}),
        [{"a": 1, "b": [{"c": "x"}]}, {"a": None, "b": None}],
        [{"a": I8(1), "b": [{"c": "x"}]}, {"a": None, "b": None}],
    ),
    "map": (pa.map_(pa.string(), pa.int8()), [[("a", 1)], [("b", 2)]], [[("a", I8(1))], [("b", I8(2))]]),
}


@pytest.mark.parametrize("name", KINDS)
def test_a_value_is_the_same_whatever_rows_are_read_with_it(write, name):
    kind, values, expected = KINDS[name]
    values, expected = [*values, None, values[0]], [*expected, None, expected[0]]
    shards = shards_of(fl.read_parquet(write("a.parquet", parquet_of({"x": pa.array(values, kind)}))))
    for start in range(4):
        for stop in range(start + 1, 5):
            rows = records_of(shards.read(Piece(0, start, stop), None))
            assert repr([row["x"] for row in rows]) == repr(expected[start:stop])


def test_numbers_come_as_whole_columns_and_a_record_is_the_callers_own(write):
    grids = np.arange(24, dtype=F32).reshape(4, 2, 3)
    columns = {
        "n": np.arange(4),
        "fixed": pa.FixedSizeListArray.from_arrays(grids.ravel(), 6),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(grids),
    }
    shards = shards_of(fl.read_parquet(write("a.parquet", parquet_of(columns)), columns=["tensor", "fixed"]))
    (slab,) = shards.read(Piece(0, 1, 4), None)
    slab.record(0)["tensor"][:] = -1
    assert list(slab.columns()) == ["tensor", "fixed"]
    np.testing.assert_array_equal(slab.columns()["tensor"], grids[1:], strict=True)
    np.testing.assert_array_equal(slab.columns()["fixed"], grids[1:].reshape(3, 6), strict=True)
    assert to_column(pa.array([[1, 2], [3, 4]])).shape == (2, 2)


def test_files_must_agree_on_the_columns_that_are_read(tmp_path, write):
    write("a.parquet", parquet_of({"n": pa.array([1, None], pa.int8()), "s": ["a", "b"]}))
    write("b.parquet", parquet_of({"s": pa.array(["c"], pa.large_string()), "n": [None]}))
    assert repr([row["n"] for row in read_all(fl.read_parquet(tmp_path, fill={"n": -1}))]) == repr(
        [I8(1), I8(-1), I8(-1)]
    )
    for options in ({"columns": ["m"]}, {"columns": "n"}, {"fill": {"m": 0}}, {"fill": {"n": "zero"}}):
        with pytest.raises(fl.ConfigError):
            fl.read_parquet(tmp_path, **options)
    write("c.parquet", parquet_of({"n": [1.5], "s": ["d"]}))
    with pytest.raises(fl.DataError, match=r"'n' is int8 in .*a\.parquet, but double in .*c\.parquet"):
        fl.read_parquet(tmp_path)
    write("c.parquet", parquet_of({"n": [None], "s": ["d"], "more": [1]}))
    with pytest.raises(fl.DataError, match="'more' that the first file lacks"):
        fl.read_parquet(tmp_path)
    assert [row["s"] for row in read_all(fl.read_parquet(tmp_path, columns=["s"]))] == list("abcd")


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "zstd", "brotli", "lz4"])
def test_a_damaged_page_is_an_error(write, codec):
    numbers = np.random.default_rng(0).integers(2**60, size=500)
    data = bytearray(parquet_of({"n": numbers}, compression=codec, write_page_checksum=True))
    assert [row["n"] for row in read_all(fl.read_parquet(write("a.parquet", data)))] == list(numbers)
    data[2000] ^= 1
    with pytest.raises(fl.DataError, match=r"a\.parquet is truncated, damaged"):
        read_all(fl.read_parquet(write("a.parquet", data)))


@pytest.mark.parametrize(("limit", "whole_decodings"), [(row_groups._MAX_SHARED_BYTES, 1), (0, 0)])
def test_lanes_share_one_row_group_unless_it_is_too_large_to_hold(write, monkeypatch, limit, whole_decodings):
    monkeypatch.setattr(row_groups, "_MAX_SHARED_BYTES", limit)
    monkeypatch.setattr(row_groups, "_SLAB_BYTES", 1000)
    calls, read = [], row_groups.pq.ParquetFile.read_row_group
    monkeypatch.setattr(
        row_groups.pq.ParquetFile, "read_row_group", lambda *a, **k: calls.append(1) or read(*a, **k)
    )
    shards = shards_of(fl.read_parquet(write("a.parquet", parquet_of({"n": np.arange(6400)}))))
    slabs = [slab for at in range(0, 6400, 400) for slab in shards.read(Piece(0, at, at + 400), None)]
    assert np.concatenate([slab.columns()["n"] for slab in slabs]).tolist() == list(range(6400))
    assert len(calls) == whole_decodings


def test_long_strings_in_a_dictionary_do_not_make_a_large_slab(write):
    path = write("a.parquet", parquet_of({"s": ["x" * 10_000] * 2000}))
    slab = next(shards_of(fl.read_parquet(path)).read(Piece(0, 0, 2000), None))
    assert len(slab) * 10_000 <= row_groups._SLAB_BYTES


def test_lists_that_are_all_empty_in_one_file_take_the_other_files_type(tmp_path):
    for name, lists in {"a": [[], []], "b": [[1], [2, 3]], "c": [[]]}.items():
        pq.write_table(pa.table({"ids": lists}), tmp_path / f"{name}.parquet")
    rows = [row["ids"] for row in fl.Loader(fl.read_parquet(tmp_path))]
    assert [row.tolist() for row in rows] == [[], [], [1], [2, 3], []]
    assert {row.dtype.name for row in rows} == {"int64"}

    pq.write_table(pa.table({"ids": [["text"]]}), tmp_path / "d.parquet")
    with pytest.raises(fl.DataError, match=r"list<int64>.*list<string> in .*d\.parquet"):
        fl.read_parquet(tmp_path)
