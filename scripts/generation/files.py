"""Each generated file, and how the checked-in one compares."""

import json
from functools import cache
from pathlib import Path

from scripts.generation import asyncapi, reference, schemas, twins
from toolbus.cli.reference import cli_reference
from toolbus_bridge import openapi
from toolbus_contracts.models.capabilities import CAPABILITIES

SCHEMAS = "contracts/schemas"


@cache
def generated() -> dict[str, str]:
    by_name = {name: schemas.schema_of(struct) for name, struct in (schemas.MESSAGES | schemas.ENVELOPES).items()}
    for name, capability in CAPABILITIES.items():
        by_name[f"{name}.input"] = capability.spec.input_schema
        by_name[f"{name}.output"] = capability.spec.output_schema
    described = {f"{SCHEMAS}/{name}.json": json.dumps(schema, indent=2) + "\n" for name, schema in by_name.items()}
    return described | {
        "actors/toolbus_actors/client/twins.pyi": twins.stub(),
        "contracts/asyncapi.yaml": asyncapi.as_text(),
        "contracts/openapi.json": openapi.as_text(),
        "docs/reference/cli.md": cli_reference(),
        "docs/reference/errors.md": reference.errors(),
        "docs/reference/settings.md": reference.settings(),
    }


def stale(root: Path) -> list[str]:
    """Files that differ, are missing, or describe a message that is gone."""
    names = {*generated(), *(path.relative_to(root).as_posix() for path in root.glob(f"{SCHEMAS}/*.json"))}
    found = {name: (root / name).read_text("utf-8") for name in names if (root / name).exists()}
    return sorted(name for name in names if found.get(name) != generated().get(name))


def write(root: Path) -> list[str]:
    names = stale(root)
    for name in names:
        if name in generated():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(generated()[name], "utf-8")
        else:
            (root / name).unlink()
    return names
