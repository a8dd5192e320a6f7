from feedline.client.crew import Crew, RemoteOptions
from feedline.wire import control_pb2 as control
from feedline.wire.address import Address
from feedline.wire.frames import MAX_CONNECTIONS


def test_the_partial_listings_of_a_restarted_dispatcher_do_not_add_up(monkeypatch):
    started = []
    monkeypatch.setattr("feedline.client.link.Link.start", lambda link: started.append(link))
    monkeypatch.setattr(Crew, "__abstractmethods__", frozenset())
    crew = Crew(RemoteOptions(Address("127.0.0.1", 1), "train", "{}", "", False, 1, 1, "warn", ""), rank=0)

    def listing(worker):
        return control.Listing(workers=[control.WorkerAddress(id=worker, data_port=1, processes=50)])

    for worker in "abc":
        crew.on_listing(listing(worker), settled=False)
    assert len(started) == MAX_CONNECTIONS

    crew.on_listing(listing("c"), settled=True)
    assert [link.endpoint.worker_id for link in started if not link.retired] == ["c"] * 50
