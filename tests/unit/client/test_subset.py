from collections import Counter

from feedline.client.subset import MAX_CONNECTIONS, choose_endpoints
from feedline.wire.control_pb2 import WorkerAddress


def pool(workers, processes):
    return [WorkerAddress(id=f"w{index}", data_port=1, processes=processes) for index in range(workers)]


def test_a_small_pool_is_used_whole_and_a_worker_with_no_host_is_at_the_dispatchers():
    endpoints = choose_endpoints(pool(3, 4), "reader", "dispatcher")
    assert len(set(endpoints)) == 12
    assert {endpoint.address.host for endpoint in endpoints} == {"dispatcher"}


def test_a_large_pool_is_shared_out_within_the_bound():
    choices = [choose_endpoints(pool(128, 4), f"reader{index}", "") for index in range(200)]
    assert {len({endpoint.worker_id for endpoint in chosen}) for chosen in choices} == {MAX_CONNECTIONS}
    load = Counter(endpoint for chosen in choices for endpoint in chosen)
    assert len(load) == 512
    assert max(load.values()) < 2 * 25


def test_losing_a_worker_moves_one_connection():
    workers = pool(100, 2)
    before = choose_endpoints(workers, "reader", "")
    after = choose_endpoints([w for w in workers if w.id != before[0].worker_id], "reader", "")
    assert set(before) - set(after) == {before[0]}
