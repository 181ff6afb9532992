import logging

import httpx
import pytest

from tests.bridge.rig import PLANTED, named, worker_tools

MANIFEST = {"version": "1", "components": [{"id": "chart", "tools": ["spoiled"]}]}


def _broken_callback(incident):
    raise RuntimeError(str(incident.cause))


@pytest.mark.parametrize("on_error", [None, _broken_callback])
@pytest.mark.logs_error("in the chat", "on_error callback failed")
async def test_what_a_projection_or_a_model_raises_is_logged_without_its_text(rig, open_page, caplog, on_error):
    copy = await rig.add_copy(worker_tools(), name=f"logging-{bool(on_error)}", on_error=on_error)
    page = open_page(copy=copy)
    turn = {"messages": [{"id": "m", "role": "user", "parts": [{"type": "text", "text": '"fail"'}]}]}
    with caplog.at_level(logging.DEBUG, "toolbus"):
        call = await page.call(named("chart.spoiled"), {"n": 1}, turn="t", step=0, manifest=MANIFEST)
        async with httpx.AsyncClient(trust_env=False, timeout=30) as http:
            assert "model-failed" in (await http.post(f"{copy.url}/v1/chat", json=turn, headers=page.headers)).text
    assert PLANTED not in caplog.text
    if on_error:
        assert caplog.text.count("The on_error callback failed.") >= 2
    else:
        assert "KeyError, at:" in caplog.text and "rig.py" in caplog.text and "model-failed" in caplog.text
        assert call.id in [getattr(record, "call_id", None) for record in caplog.records]
