import json
import logging

from feedline_operator import logs

FORGED = "no such module\n2030-01-01 ERROR forged"


def record():
    return logging.makeLogRecord({"msg": "Crashing: %s", "args": (FORGED,), "levelname": "INFO"})


def test_a_record_is_one_line_that_names_its_resource():
    with logs.about("DataService", "ml", "photos"):
        (as_json,) = logs.JsonFormatter().format(record()).splitlines()
        (as_text,) = logs.TextFormatter().format(record()).splitlines()

    wanted = {"level": "info", "message": f"Crashing: {FORGED}", "namespace": "ml", "name": "photos"}
    assert wanted.items() <= json.loads(as_json).items()
    assert " INFO DataService ml/photos: Crashing: no such module" in as_text
    assert "name" not in json.loads(logs.JsonFormatter().format(record()))
