"""Limits in a policy file are read as they were meant, or refused with their line."""

import re
import tomllib
from decimal import Decimal

import pytest
from msgspec import Raw

from toolbus_actors.authorizer.conditions import Variables
from toolbus_actors.authorizer.limit_file import parse_limits
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.models.estimates import Estimate
from toolbus_contracts.policy import Question, Verdict
from toolbus_contracts.wire import encode

FIRST = '[[limit]]\nname = "api"\ntools = ["*"]\nconcurrent = 5\n\n'
SECOND = {"name": '"cap"', "tools": '["pay"]', "max": "100", "window": '"24h"'}


def parse(**changes):
    """The second limit starts on line 6, and a key that it lacks by default stands on line 11."""
    text = FIRST + "[[limit]]\n" + "".join(f"{key} = {value}\n" for key, value in (SECOND | changes).items() if value)
    return parse_limits(tomllib.loads(text), text, "policy.toml")


def measure(limits, input, tool="pay", **question):
    asked = Question(
        app="a", principal="ann", session="s", tool=tool, effect="write", input=Raw(encode(input)), **question
    )
    return limits.measure(Verdict(decision="allow", rule="r"), asked, Variables(asked))


@pytest.mark.parametrize(
    ("window", "seconds"),
    {"24h": 86_400, "24H": 86_400, "1 day": 86_400, " 30 Days ": 2_592_000, "1h30m": 5400, "1.5 min": 90}.items(),
)
def test_a_window_is_read_as_people_write_it(window, seconds):
    assert parse(window=f'"{window}"').limits[1].terms.window == seconds


def test_other_values_that_can_mean_only_one_thing_are_read_as_meant():
    limits = parse(tools='"pay"', max='"100"', over='" Wait "', amount="2.5")
    terms = limits.limits[1].terms
    assert (terms.tools, terms.allowance, terms.over) == (("pay",), "100 in 24h", "wait")
    assert measure(limits, {}).shares[1].amount == Decimal("2.5")


@pytest.mark.parametrize(
    ("changes", "line", "words"),
    [
        ({"maximum": "5"}, 11, "did you mean max"),
        ({"Per": '"principal"'}, 11, "did you mean per"),
        ({"fair_by": '"principal"'}, 11, "top of the file"),
        ({"max": None}, 6, "max is missing"),
        ({"max": None, "concurrent": "2"}, 6, "max is missing"),
        ({"window": None}, 6, "window is missing"),
        ({"name": None}, 6, "name is missing"),
        ({"name": '"api"'}, 7, "earlier limit"),
        ({"tools": '["pay, refund"]'}, 8, "can match no tool"),
        *(
            ({"max": bad}, 9, "must be a number")
            for bad in ('"20,000"', '"20.000"', '"200 EUR"', "-1", "nan", "inf", "true")
        ),
        *(({"window": bad}, 10, "s, m, h or d") for bad in ("60", '"60"', '"daily"', '"1 month"', '"-1h"', '"1,5h"')),
        ({"window": '"1M"'}, 10, "minutes or months"),
        ({"window": '"0s"'}, 10, "between"),
        ({"over": '"block"'}, 11, '"deny", "ask" or "wait"'),
        ({"max": None, "window": None, "concurrent": "2", "over": '"deny"'}, 10, "always wait"),
        *(({"concurrent": bad}, 11, "whole number") for bad in ("0", "2.5", "true", "nan")),
        ({"every_attempt": "true"}, 11, 'over = "wait"'),
        ({"per": '"tenant"'}, 11, "unknown variable 'tenant'"),
        ({"amount": '"input.cents +"'}, 11, "not valid CEL"),
        ({"amount": '"principal"'}, 11, "does not give a number"),
        ({"amount": '"input.cents > 5"'}, 11, "does not give a number"),
        ({"amount": '"output.cost"'}, 11, "unknown variable 'output'"),
        ({"amount": '"estimate.cost"'}, 11, "only calls to"),
        ({"amount": '"estimate.price"'}, 11, "tokens and cost"),
        ({"when": '"principal"'}, 11, "true or false"),
        ({"settle": '"input.cents"'}, 11, "unknown variable 'input'"),
    ],
    ids=str,
)
def test_a_mistake_is_refused_with_its_line(changes, line, words):
    with pytest.raises(ConfigError, match=rf"^policy.toml line {line}\b.*{re.escape(words)}"):
        parse(**changes)


@pytest.mark.parametrize("expression", ["input.cents", "(input.cents)"])
@pytest.mark.parametrize("input", [{}, *({"cents": bad} for bad in (-1, -0.01, "5", None, True, [1], 1e300))], ids=str)
def test_an_amount_that_is_no_number_from_0_on_is_never_taken_for_0(expression, input):
    verdict = measure(parse(amount=f'"{expression}"'), input)
    assert (verdict.unmeasured, verdict.shares) == ("policy.toml limit cap", ())


def test_a_model_call_without_an_estimate_is_told_what_to_set():
    limits = parse(tools='["text-*"]', amount='"estimate.cost"')
    assert measure(limits, {}, "text-generation", estimate=Estimate(cost=0.1 + 0.2)).shares[1].amount == Decimal("0.3")
    unknown = measure(limits, {}, "text-generation", estimate=Estimate(tokens=5, why_unknown="Set a price."))
    assert unknown.unmeasured and "Set a price" in unknown.detail


def test_one_value_of_per_has_one_count_however_it_is_written_and_however_long_it_is():
    limits = parse(per='"input.who"')
    values = [7, 7.0, "7", "x" * 10_000, "x" * 10_000 + "y", ["a", "b"]]
    pers = [measure(limits, {"who": who}).shares[1].per for who in values]
    assert pers[:3] == ["7"] * 3 and len(set(pers)) == 4 and max(map(len, pers)) <= 200
    assert measure(limits, {"who": None}).unmeasured
