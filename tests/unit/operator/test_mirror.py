"""The copy of our children, against an API server's history played in every order that a race allows."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st

from feedline_operator.api.kinds import SERVICE, Key
from feedline_operator.kube.mirror import Mirror

OWNER = Key("ml", "photos")


def child(name, version, owner="photos"):
    metadata = {"namespace": "ml", "name": name, "resourceVersion": str(version), "labels": {"owner": owner}}
    return {"metadata": metadata | {"managedFields": ["large"]}}


def fill(mirror, version, *items, meanwhile=()):
    async def pages():
        assert not mirror.is_current
        for written in meanwhile:
            mirror.record_write(written)
        yield {"metadata": {"resourceVersion": str(version)}, "items": items}

    asyncio.run(mirror.fill(pages()))
    return mirror


def versions(mirror, owner=OWNER):
    return {
        each["metadata"]["name"]: int(each["metadata"]["resourceVersion"])
        for each in mirror.children_of(owner)
    }


@given(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from(["ours", "theirs", "deleted"]))), st.data())
def test_it_never_forgets_our_write_and_ends_as_the_api_server_does(history, data):
    mirror, truth = fill(Mirror(SERVICE, "owner"), 0), {}
    changes = [(child(name, version), what) for version, (name, what) in enumerate(history, 1)]
    answers = [manifest for manifest, what in changes if what == "ours"]

    while changes or answers:
        if answers and (not changes or data.draw(st.booleans())):
            written = answers.pop(0)
            mirror.record_write(written)
            name, version = written["metadata"]["name"], int(written["metadata"]["resourceVersion"])
            assert versions(mirror).get(name, 0) >= version or (name, "deleted") in history[version:]
        else:
            manifest, what = changes.pop(0)
            name, version = manifest["metadata"]["name"], int(manifest["metadata"]["resourceVersion"])
            before = versions(mirror).get(name, 0)
            mirror.follow(manifest, deleted=what == "deleted")
            assert before <= version or versions(mirror)[name] == before
            truth[name] = None if what == "deleted" else version

    assert versions(mirror) == {name: version for name, version in truth.items() if version}


def test_a_late_answer_to_our_write_does_not_revive_a_deleted_child():
    mirror = fill(Mirror(SERVICE, "owner"), 0)
    mirror.follow(child("a", 1), deleted=False)
    mirror.follow(child("a", 2), deleted=True)

    mirror.record_write(child("a", 1))

    assert versions(mirror) == {}


def test_a_new_list_drops_what_vanished_and_keeps_what_we_wrote_after_it():
    mirror = fill(Mirror(SERVICE, "owner"), 90, child("vanished", 90))
    writes = child("deleted-again", 8), child("newer", 11), child("created", 12)

    fill(mirror, 10, child("newer", 7), child("listed", 9), meanwhile=writes)

    assert versions(mirror) == {"newer": 11, "created": 12, "listed": 9}


def test_a_relabelled_child_moves_and_names_its_earlier_owner():
    mirror = fill(Mirror(SERVICE, "owner"), 1, child("a", 1))

    assert mirror.follow(child("a", 2, owner="sounds"), deleted=False) == {"owner": "photos"}
    assert (versions(mirror), versions(mirror, Key("ml", "sounds"))) == ({}, {"a": 2})


def test_a_reader_gets_a_typed_copy_of_its_own():
    mirror = fill(Mirror(SERVICE, "owner"), 1, child("a", 1))
    mirror.children_of(OWNER)[0]["metadata"].clear()

    (found,) = mirror.children_of(OWNER)
    assert (found["kind"], found["metadata"]["name"]) == ("Service", "a")
    assert "managedFields" not in found["metadata"]
