"""The types of a table's columns, as learnt from its records."""

import json

import numpy as np
import pytest

import feedline as fl
from feedline.formats import survey
from tests.support.files import read_all


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_a_small_dataset_is_looked_at_whole(tmp_path, write):
    for index in range(20):
        write(f"{index:02}.jsonl", jsonl({"x": 1, "box": [[1, 2]], "tags": [], "note": None}))
        write(f"{index:02}.csv", "x,zip,late\n1,1,\n")
    write("19.jsonl", jsonl(*[{"x": 1}] * 1001, {"x": 1.5, "box": [[1, 0.5]], "tags": ["a"], "note": "b"}))
    write("19.csv", "x,zip,late\n" + "1,1,\n" * 1001 + "1.5,007,2\n")
    first, *_, last = read_all(fl.read_jsonl(tmp_path))
    assert repr(first) == repr({"x": 1.0, "box": [[1.0, 2.0]], "tags": [], "note": None})
    assert repr(last) == repr({"x": 1.5, "box": [[1.0, 0.5]], "tags": ["a"], "note": "b"})
    first, *_, last = read_all(fl.read_csv(tmp_path))
    assert repr([first, last]) == repr(
        [{"x": 1.0, "zip": "1", "late": None}, {"x": 1.5, "zip": "007", "late": 2}]
    )


def test_a_large_file_of_json_is_looked_at_in_several_places(write, large):
    path = write("a.jsonl", jsonl(*[{"x": 1}] * 3000, *[{"x": 1.5}] * 1000))
    assert {type(row["x"]) for row in read_all(fl.read_jsonl(path))} == {float}


@pytest.mark.parametrize(
    ("read", "header", "usual", "late", "needed", "spelt"),
    [
        (fl.read_csv, "x\n", "1", "1.5", float, "float"),
        (fl.read_csv, "x\n", "1", "007", str, "str"),
        (fl.read_jsonl, "", '{"x": 1}', '{"x": 1.5}', float, "float"),
        (fl.read_jsonl, "", '{"x": [1]}', '{"x": [1.5]}', list[float], r"list\[float\]"),
    ],
)
def test_a_sound_value_that_the_sample_missed_is_never_skipped(
    write, large, monkeypatch, read, header, usual, late, needed, spelt
):
    monkeypatch.setattr(survey, "SAMPLED_FILES", 1)
    path = write("a", header + f"{usual}\n" * 1000 + late)
    with pytest.raises(fl.PipelineError, match=f"Pass types={{'x': {spelt}}}.*line 100[12]"):
        list(fl.Loader(read(path, on_error="skip").batch(512, lanes=1)))
    assert len(read_all(read(path, types={"x": needed}))) == 1001


def test_optional_fields_make_batches_and_fill_makes_them_arrays(write):
    path = write("a.jsonl", jsonl({"n": 1}, {"text": "a", "n": None}, {"n": 3, "text": None}, {"text": "b"}))
    (batch,) = fl.Loader(fl.read_jsonl(path).batch(4, lanes=2))
    assert batch == {"n": [1, None, 3, None], "text": [None, "a", None, "b"]}
    (batch,) = fl.Loader(fl.read_jsonl(path, columns=["n"], fill={"n": -1}).batch(4, lanes=2))
    assert repr(batch) == repr({"n": np.array([1, -1, 3, -1])})
    table = write("a.csv", "n,text\n1,\nNA,a\n")
    (batch,) = fl.Loader(fl.read_csv(table, fill={"n": np.nan, "text": "?"}).batch(2))
    assert repr(batch) == repr({"n": np.array([1, np.nan]), "text": ["?", "a"]})
    for read, file in ((fl.read_jsonl, path), (fl.read_csv, table)):
        for options, reason in (({"fill": {"n": "x"}}, "fill.* int"), ({"columns": ["typo"]}, "'typo'")):
            with pytest.raises(fl.ConfigError, match=reason):
                read(file, **options)


def test_keys_that_are_data_do_not_become_columns(write):
    counts = [{f"word {number}": 1} for number in range(300)]
    assert read_all(fl.read_jsonl(write("a.jsonl", jsonl(*counts)))) == counts


def test_a_stray_word_among_booleans_is_a_bad_record(write):
    with pytest.raises(fl.BadRecordError, match="'maybe', but its type is bool"):
        read_all(fl.read_csv(write("a.csv", "ok\ntrue\nfalse\ntrue\nmaybe\n")))
