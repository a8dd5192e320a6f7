import itertools
from collections import Counter

import numpy as np
import pytest
import s3fs

import feedline as fl
from feedline.formats import files as file_access
from feedline.formats import splitting
from feedline.pipeline import transient
from tests.support.files import WRITERS, id_of, image_of, parquet_of, reader, write_shards
from tests.support.storage import BUCKET, serve_s3


@pytest.fixture(scope="module")
def server():
    with pytest.MonkeyPatch.context() as patch:
        # Otherwise botocore may look for a cloud's metadata server.
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("NO_PROXY", "127.0.0.1")
        with serve_s3() as store:
            yield store


@pytest.fixture
def s3(server, monkeypatch):
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    monkeypatch.setattr(transient, "_FIRST_DELAY_SECONDS", 0.001)
    monkeypatch.setattr(splitting, "COUNTED_BYTES", -1)
    monkeypatch.setattr(file_access, "BLOCK_BYTES", 128 << 10)
    server.proxy.fault = lambda path, offset: None
    return server


def noise(number):
    return np.random.default_rng(number).bytes(1000).hex()


def batches(pipeline):
    return list(fl.Loader(pipeline.map(id_of).batch(32, lanes=4, collate=list)))


@pytest.mark.parametrize(("kind", "suffix"), [*((kind, "") for kind in WRITERS), ("tar", ".gz")])
def test_a_cut_connection_and_a_busy_server_change_nothing(s3, tmp_path, caplog, kind, suffix):
    url = s3.upload(write_shards(tmp_path, kind, [400, 0, 30], suffix, noise), kind + suffix)
    remote, tries = reader(kind)(f"{url}/*", storage_options=s3.options, on_error="skip"), Counter()

    def fault(path, offset):
        tries[path, offset] += 1
        return {1: "cut", 2: 503}.get(tries[path, offset]) if offset else None

    s3.proxy.fault = fault
    local = reader(kind)(tmp_path)
    found = batches(remote)
    assert found == batches(local)
    assert sorted(itertools.chain(*found)) == list(range(430))
    assert "tries again after ClientPayloadError" in caplog.text
    assert remote.source.fingerprint() == local.source.fingerprint()


def test_an_outage_is_no_bad_record_and_no_end_of_file(s3):
    url = s3.put("outage/a.jsonl", WRITERS["jsonl"]([(number, noise(number)) for number in range(1500)]))
    pipeline = fl.read_jsonl(url, storage_options=s3.options, on_error="skip")
    pipeline.source.fingerprint()
    s3.proxy.fault = lambda path, offset: "cut" if offset > 2_500_000 else None
    with pytest.raises(fl.FeedlineError, match="payload"):
        batches(pipeline)
    s3.proxy.fault = lambda path, offset: None
    assert sorted(itertools.chain(*batches(pipeline))) == list(range(1500))


def test_an_object_that_is_replaced_in_mid_shard_is_caught(s3):
    def content(letter):
        return WRITERS["jsonl"]([(number, letter * 4000) for number in range(1500)])

    pipeline = fl.read_jsonl(s3.put("replaced/a.jsonl", content("a")), storage_options=s3.options)
    rows = (row for batch in fl.Loader(pipeline.batch(10, lanes=1)) for row in batch["text"])
    seen = [next(rows)]
    s3.put("replaced/a.jsonl", content("b"))
    with pytest.raises(fl.FeedlineError, match=r"replaced/a\.jsonl has changed"):
        seen.extend(rows)
    assert set(seen) == {"a" * 4000}


def test_only_the_wanted_columns_and_windows_are_fetched(s3):
    wide = {"id": np.arange(3000), "text": list(map(noise, range(3000)))}
    table = s3.put("wide.parquet", parquet_of(wide))
    tokens = s3.put("tokens.bin", np.arange(10**6, dtype="<u4").tobytes())
    before = s3.proxy.bytes_sent
    ids = batches(fl.read_parquet(table, columns=["id"], storage_options=s3.options))
    assert sorted(itertools.chain(*ids)) == list(range(3000))
    windows = fl.read_tokens(tokens, 100, dtype="uint32", storage_options=s3.options)
    batch = next(iter(fl.Loader(windows.shuffle().batch(4))))
    np.testing.assert_array_equal(batch, batch[:, :1] + np.arange(100))
    assert s3.proxy.bytes_sent - before < 1_000_000


def test_folders_braces_and_web_addresses(s3):
    for index, name in enumerate(["a/0.png", "a/1.PNG", "b/2.png", "b/.3.png", "b/"]):
        s3.put(f"photos/{name}", image_of(np.full((2, 2), index, np.uint8)) if "." in name else b"")
    for paths in ("photos", "photos/{a/0.png,a/1.PNG,b/2.png}"):
        (batch,) = fl.Loader(fl.read_images(f"s3://{BUCKET}/{paths}", storage_options=s3.options).batch(3))
        assert (batch["image"][:, 0, 0, 0].tolist(), batch["label"].tolist()) == ([0, 1, 2], [0, 0, 1])
    for paths, message in (("photos/*.jpg", "no file matches"), ("none.csv", "no file or folder")):
        with pytest.raises(fl.ConfigError, match=message):
            fl.read_csv(f"s3://{BUCKET}/{paths}", storage_options=s3.options)

    s3.put("web.csv", b"id,text\n1,a\n2\n")
    with pytest.raises(fl.PipelineError, match=r"web\.csv, line 3") as caught:
        batches(fl.read_csv(f"{s3.proxy.url}/{BUCKET}/web.csv?token=hush"))
    assert "hush" not in str(caught.value)
