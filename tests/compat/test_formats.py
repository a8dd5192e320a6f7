"""Files that each format's own library wrote, compared with what that library reads."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import webdataset

import feedline as fl


def in_file_order(pipeline):
    return [row for batch in fl.Loader(pipeline.batch(7, collate=list, lanes=1)) for row in batch]


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_webdataset(tmp_path, name):
    rng, path = np.random.default_rng(0), str(tmp_path / name)
    with webdataset.TarWriter(path) as writer:
        for number in range(20):
            image = rng.integers(256, size=(8, 6, 3), dtype=np.uint8)
            sample = {"jpg": image, "mask.png": image, "cls": number, "txt": "é", "json": {"n": [number]}}
            writer.write({"__key__": f"part/{number:03}", "npy": image[0].astype(np.float32), **sample})

    def theirs(dataset):
        return [{k: v for k, v in row.items() if k not in ("__url__", "__local_path__")} for row in dataset]

    dataset = webdataset.WebDataset(path, shardshuffle=False)
    assert in_file_order(fl.read_webdataset(path)) == theirs(dataset)
    np.testing.assert_equal(
        in_file_order(fl.read_webdataset(path, decode=True)), theirs(dataset.decode("rgb8"))
    )


def feature(**lists):
    ((kind, values),) = lists.items()
    return tf.train.Feature(**{kind: {"value": values}})


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_tfrecord(tmp_path, compression):
    path = str(tmp_path / "train-00000-of-00001")
    with tf.io.TFRecordWriter(path, compression) as writer:
        for number in range(20):
            features = {
                "label": feature(int64_list=[number - 2**62]),
                "box": feature(float_list=[0.1, number, -1, 2]),
                "image": feature(bytes_list=[b"\0\xff%d\0" % number]),
                "tokens": feature(int64_list=range(number)) if number else tf.train.Feature(),
            }
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    raw = list(tf.data.TFRecordDataset(path, compression).as_numpy_iterator())
    assert in_file_order(fl.read_tfrecord(tmp_path, parse=False)) == raw

    shapes = {"label": (), "box": (2, 2), "image": ()}
    dtypes = {"label": tf.int64, "box": tf.float32, "image": tf.string}
    theirs = tf.io.parse_example(raw, {n: tf.io.FixedLenFeature(shapes[n], dtypes[n]) for n in shapes})
    pipeline = fl.read_tfrecord(tmp_path, shapes=shapes)
    rows = in_file_order(pipeline)
    for name in ("label", "box"):
        np.testing.assert_array_equal(
            np.stack([row[name] for row in rows]), theirs[name].numpy(), strict=True
        )
    assert [row["image"] for row in rows] == theirs["image"].numpy().tolist()
    for number, row in enumerate(rows):
        np.testing.assert_array_equal(row["tokens"], np.arange(number), strict=True)
    with pytest.raises(fl.PipelineError, match=r"'box' has 4 values, which do not make the shape \(3,\)"):
        in_file_order(fl.read_tfrecord(tmp_path, shapes={"box": (3,)}))


def test_sequence_examples_and_a_feature_that_changes_its_type(tmp_path):
    steps = {"frames": {"feature": [feature(float_list=[1, 2]), feature(float_list=[3])]}}
    with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord")) as writer:
        for name in (feature(bytes_list=[b"a", b"b"]), feature(int64_list=[1])):
            example = tf.train.SequenceExample(
                context={"feature": {"name": name}}, feature_lists={"feature_list": steps}
            )
            writer.write(example.SerializeToString())
    rows = in_file_order(fl.read_tfrecord(tmp_path, on_error="skip"))
    np.testing.assert_equal(rows, [{"frames": [np.array([1, 2]), np.array([3])], "name": [b"a", b"b"]}])


def test_tables_from_pandas(tmp_path):
    table = pd.DataFrame(
        {"n": [1, -2], "x": [0.25, 1e-7], "s": ['a "b",\r\nc', "é\u2028"], "ok": [True, False]}
    )
    table.to_csv(tmp_path / "a.csv.bz2", index=False)
    table.to_json(tmp_path / "a.jsonl.zst", orient="records", lines=True, force_ascii=False)
    table.astype({"s": "category"}).to_parquet(tmp_path / "a.parquet")
    for read in (fl.read_csv, fl.read_jsonl, fl.read_parquet):
        assert in_file_order(read(tmp_path)) == table.to_dict("records")
