import random
import re

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.bridge.rig import ANYTHING, MANIFEST, SECRET, make_catalog, named
from toolbus import ConfigError
from toolbus.bridge import Address, Bridge, BridgeError, Catalog, Limits, Manifest
from toolbus_bridge.catalog import model_name

ids = st.text("aZ9_-. é\n\U0001f600", min_size=1, max_size=200)


def manifest_of(tools, version="1"):
    components = [{"id": id, "tools": keys} for id, keys in tools]
    return msgspec.convert({"version": version, "components": components}, Manifest)


@settings(derandomize=True, deadline=None)
@given(ids, ids)
def test_any_address_gets_a_name_that_providers_accept(component, tool):
    assert re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,62}", model_name(Address(component=component, tool=tool)))


def test_names_never_change_and_tell_similar_addresses_apart():
    assert named("sales-chart.show") == "sales_chart_show_aa723341"
    assert len({named(address) for address in ("a_b.c", "a.b_c", "a-b.c")}) == 3


def test_the_routing_map_leads_from_each_name_back_to_its_address():
    routes = make_catalog().resolve(msgspec.convert(MANIFEST, Manifest))
    assert routes[named("twin.show")].address == Address(component="twin", tool="show")
    assert "today" not in routes


def test_two_addresses_whose_names_collide_refuse_the_manifest():
    dice, seen = random.Random(5), {}
    while True:
        id = "x" * 48 + dice.randbytes(8).hex()
        if (other := seen.setdefault(named(f"{id}.show"), id)) != id:
            break
    catalog = Catalog()
    for each in (id, other):
        catalog.add(each, "show", server_tool="series")
    assert catalog.resolve(manifest_of([(id, ["show"])]))
    with pytest.raises(BridgeError, match="another tool has"):
        catalog.resolve(manifest_of([(id, ["show"]), (other, ["show"])]))


def test_a_version_is_checked_only_when_the_host_names_one():
    assert Catalog().resolve(manifest_of([], "anything")) == {}
    with pytest.raises(BridgeError, match="another version"):
        Catalog(version="2").resolve(manifest_of([], "1"))


def test_a_default_tool_needs_a_description_and_a_name_of_its_own():
    with pytest.raises(ConfigError, match="no description"):
        Catalog().default_tool(effect="read", name="today")(lambda: "")
    with pytest.raises(ConfigError, match="name of another tool"):
        make_catalog().default_tool(effect="read", name=named("chart.show"), description="A clash.")(lambda: "")
    with pytest.raises(ConfigError, match="a default tool has its name"):
        Catalog(default_tools=[named("chart.show")]).add("chart", "show", server_tool="series")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"description": " "}, "no description"),
        ({"effect": None}, "effect must be"),
        ({"input_schema": None}, "needs an input_schema"),
        ({"input_schema": {"type": "object", "required": 3}}, "The tool 'new'"),
        ({"approval": True}, "approval must be"),
        ({"name": "series"}, "another tool is named"),
        ({"server_tool": "series", "timeout": 3}, "set on its worker"),
    ],
)
def test_a_mistake_in_an_entry_is_named_when_it_is_added(change, complaint):
    entry = {"description": "Shows.", "effect": "read", "input_schema": ANYTHING} | change
    with pytest.raises(ConfigError, match=complaint):
        make_catalog().add("chart", "new", **entry)


def test_there_is_no_default_secret_and_no_wildcard_origin(monkeypatch):
    monkeypatch.delenv("TOOLBUS_BRIDGE_SECRET", raising=False)
    for secret in (None, "short"):
        with pytest.raises(ConfigError, match="TOOLBUS_BRIDGE_SECRET"):
            Bridge(Catalog(), secret=secret)
    for origin in ("*", "https://shop.example/"):
        with pytest.raises(ConfigError, match="not an origin"):
            Bridge(Catalog(), secret=SECRET, origins=[origin])
    with pytest.raises(ConfigError, match="tab_lease"):
        Limits(tab_lease=0)
