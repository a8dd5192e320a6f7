import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import feedline as fl
from tests.support import pipelines
from tests.support.compare import frozen

NUMBERS = fl.source(range(6))


def draw(record, rng):
    return record, rng.random()


def epoch(pipeline, number=0, **options):
    loader = fl.Loader(pipeline, **options)
    loader.set_epoch(number)
    return list(loader)


def test_stages_run_in_order_on_untouched_records_and_leave_the_pipeline_as_it_was():
    longer = NUMBERS.map(lambda x: {x}).map(lambda s: s.pop() * 2).batch(3).map(lambda batch: batch + 1)
    assert [batch.tolist() for batch in epoch(longer)] == [[1, 3, 5], [7, 9, 11]]
    assert epoch(NUMBERS) == list(range(6))


def test_rng_follows_the_record_and_not_its_position_or_plain_maps():
    plain = epoch(NUMBERS.random_map(draw))
    assert sorted(epoch(NUMBERS.map(int).random_map(draw).shuffle())) == plain


def test_rng_differs_by_seed_epoch_stage_and_record():
    twice = NUMBERS.random_map(draw).random_map(lambda pair, rng: (pair[1], rng.random()))
    values = [v for seed in (0, 1) for n in (0, 1) for pair in epoch(twice, n, seed=seed) for v in pair]
    assert len(set(values)) == 2 * 2 * 2 * 6


def test_rng_after_batch_differs_by_step_and_rank():
    pipeline = NUMBERS.batch(2).random_map(lambda batch, rng: rng.random())
    assert len({value for rank in (0, 1) for value in epoch(pipeline, rank=rank, world_size=2)}) == 6


def test_spawned_generators_are_repeatable_too():
    pipeline = NUMBERS.random_map(lambda _, rng: rng.spawn(1)[0].random())
    assert epoch(pipeline) == epoch(pipeline)


def test_global_generators_are_seeded_for_each_record_and_handed_back():
    def trainer_draws(between):
        random.seed(1)
        np.random.seed(1)
        return [(np.random.normal(), between(), random.gauss(0, 1))[::2] for _ in range(5)]

    batches = iter(fl.Loader(pipelines.noisy(batch=2)))
    assert trainer_draws(lambda: next(batches)) == trainer_draws(lambda: None)

    records = epoch(pipelines.noisy(batch=None))
    assert frozen(records) == frozen(epoch(pipelines.noisy(batch=None)))
    assert len({record["python"] for record in records} | {record["numpy"][0] for record in records}) == 200


def test_loaders_on_several_threads_do_not_disturb_each_other():
    def slow_draws(_):
        return [(threading.Event().wait(0.0005), random.random())[1] for _ in range(3)]

    pipeline = NUMBERS.map(slow_draws)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(epoch, [pipeline] * 4)) == [epoch(pipeline)] * 4


def test_in_process_code_runs_inside_next_and_no_further_ahead():
    calls = []
    batches = iter(fl.Loader(NUMBERS.map(lambda x: calls.append((x, threading.get_ident())) or x).batch(2)))
    assert calls == []
    next(batches)
    assert calls == [(0, threading.get_ident()), (1, threading.get_ident())]


def test_a_stage_that_works_in_place_cannot_spoil_an_array_source():
    array = np.zeros((4, 2))
    for pipeline in (fl.source(array), fl.source(array).batch(2)):
        epoch(pipeline.map(lambda rows: rows.__iadd__(1)))
    assert not array.any()


class Bulk:
    def __init__(self, broken=None):
        self.calls, self.broken = [], broken

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return 1 // (index != self.broken) * index

    def __getitems__(self, indices):
        self.calls.append(indices)
        return [self[index] for index in indices]


@pytest.mark.parametrize(("pure", "calls"), [(True, [[0, 1], [2, 3]]), (False, [])])
def test_only_a_pure_source_is_read_in_bulk(pure, calls):
    dataset = Bulk()
    assert [batch.tolist() for batch in epoch(fl.source(dataset, pure=pure).batch(2))] == [[0, 1], [2, 3]]
    assert dataset.calls == calls


def test_a_failed_bulk_read_still_names_the_record():
    with pytest.raises(fl.PipelineError, match=r"stage source\(Bulk\) failed on record 3: ZeroDivisionError"):
        epoch(fl.source(Bulk(broken=3), pure=True).batch(2))


def test_sample_follows_the_weights_of_the_sources_records():
    weights = np.array([0, 1, 2, 0, 7, 0])
    for pipeline in (NUMBERS.sample(weights, 20_000), NUMBERS.shuffle().sample(weights, 20_000)):
        counts = np.bincount(epoch(pipeline.batch(20_000))[0], minlength=6)
        assert not counts[weights == 0].any()
        assert stats.chisquare(counts[weights > 0], weights[weights > 0] * 2000).pvalue > 1e-4


def test_each_draw_of_a_record_gets_its_own_augmentation_and_each_epoch_its_own_draws():
    pipeline = NUMBERS.sample([1] * 6, 50)
    assert len(set(epoch(pipeline.random_map(draw)))) == 50
    assert epoch(pipeline, 0) != epoch(pipeline, 1)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: fl.source(iter([1])), "needs an object with __len__ and __getitem__"),
        (lambda: fl.source("/data/train"), "not a name or a path"),
        (lambda: fl.source(Bulk), "not the class Bulk"),
        (lambda: fl.source({"x": np.ones(2), "y": np.ones(3)}), "columns differ in length"),
        (lambda: fl.source({"x": [1]}), "must map names to NumPy arrays"),
        (lambda: NUMBERS.map(None), "map needs a function"),
        (lambda: NUMBERS.batch(0), "batch size must be at least 1"),
        (lambda: NUMBERS.batch(2.0), "must be a whole number"),
        (lambda: NUMBERS.batch(2, tail="wrap"), "'keep', 'drop', 'pad'"),
        (lambda: NUMBERS.batch(2, mask=True), "name of a field"),
        (lambda: NUMBERS.batch(2).batch(2), "only once"),
        (lambda: NUMBERS.batch(2).shuffle(), "must come before batch"),
        (lambda: NUMBERS.sample([1, 2], 5), "one weight for each of the 6 records"),
        (lambda: NUMBERS.sample([1, 1, -1, 1, 1, 1], 5), "weight 2 is -1"),
        (lambda: NUMBERS.sample([np.nan] * 6, 5), "must be finite"),
        (lambda: NUMBERS.sample([0] * 6, 5), "above zero"),
        (lambda: fl.Loader(pipelines.counting), "call it first"),
        (lambda: fl.Loader(NUMBERS, service="photos:5050"), "readers never send code"),
        (lambda: fl.Loader("train"), "FEEDLINE_SERVICE"),
        (lambda: fl.Loader(NUMBERS, seed=-1), "seed must be at least 0"),
        (lambda: fl.Loader(NUMBERS, transport="udp"), "'auto', 'tcp'"),
        (lambda: fl.Loader(NUMBERS, timeout=0), "above zero"),
    ],
)
def test_a_mistake_is_refused_when_it_is_made(build, reason):
    with pytest.raises(fl.ConfigError, match=reason):
        build()
