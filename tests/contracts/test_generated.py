"""The files that scripts/generate writes."""

import json
from pathlib import Path

import jsonschema
import msgspec
import pytest

from scripts.generation import asyncapi, files, schemas
from toolbus_contracts.work import Orders

ROOT = Path(__file__).parents[2]


def test_no_generated_file_is_stale():
    assert files.stale(ROOT) == [], "Run scripts/generate."


def test_an_edited_a_missing_and_a_left_over_file_are_stale_until_written_again(tmp_path):
    files.write(tmp_path)
    edited, missing, left = "contracts/asyncapi.yaml", "contracts/schemas/Hello.json", "contracts/schemas/Old.json"
    (tmp_path / edited).write_text("asyncapi: 3.0.0\n")
    (tmp_path / missing).rename(tmp_path / left)
    assert files.stale(tmp_path) == files.write(tmp_path) == [edited, missing, left]
    assert files.stale(tmp_path) == []


def test_every_message_is_described_and_has_a_subject():
    document = asyncapi.document()
    placed = {name for channel in document["channels"].values() for name in channel["messages"]}
    assert placed == set(schemas.MESSAGES)
    assert [name for name, message in document["components"]["messages"].items() if not message["summary"]] == []


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"probe": True},
        {"v": 2},
        {"extra": 1},
        {"mark": [1]},
        {"mark": [1, 2, 3]},
        {"mark": [1, "2"]},
        {"jobs": [{}]},
    ],
    ids=str,
)
def test_a_schema_takes_what_the_decoder_takes(change):
    schema = json.loads(files.generated()["contracts/schemas/Orders.json"])
    message = {"type": "Orders", "mark": [1, 2]} | change
    try:
        decodes = bool(msgspec.convert(message, Orders))
    except msgspec.ValidationError:
        decodes = False
    assert jsonschema.Draft7Validator(schema).is_valid(message) == decodes
