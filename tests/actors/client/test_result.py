"""A `Result` as a web app hands it on."""

import dataclasses

import httpx
import msgspec
import pytest
from fastapi import FastAPI

import toolbus
from toolbus_contracts.calls import CallResult
from toolbus_contracts.errors import failure

SENT = CallResult(call_id="c", tool="t", key="k", state="succeeded", output=msgspec.Raw(b'{"n": 1}'), session="private")
FAILED = msgspec.structs.replace(SENT, state="failed", output=msgspec.Raw(b"null"), error=failure("tool-failed"))


@pytest.mark.parametrize("sent", [SENT, FAILED])
async def test_a_fastapi_route_returns_a_result_as_json(sent):
    app, result = FastAPI(), toolbus.Result.of(sent)

    @app.get("/plain")
    async def plain():
        return result

    @app.get("/typed")
    async def typed() -> toolbus.Result:
        return result

    @app.get("/nested")
    async def nested():
        return {"results": [result], "error": result.error}

    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as client:
        got = {path: (await client.get(f"/{path}")).json() for path in ("plain", "typed", "nested", "openapi.json")}
    assert got["plain"] == got["typed"] == got["nested"]["results"][0] == result.to_dict()
    assert (got["plain"]["state"], got["plain"]["output"]) == (sent.state, result.output)
    assert (got["nested"]["error"] or {}).get("code") == (sent.error and "tool-failed")
    assert "private" not in str(got) and "/typed" in got["openapi.json"]["paths"]


def test_a_copy_of_a_result_keeps_what_is_not_among_its_fields():
    assert dataclasses.replace(toolbus.Result.of(SENT), replayed=True).session == "private"
