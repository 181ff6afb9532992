import msgspec
import pytest

from toolbus import ConfigError, Model, Price
from toolbus_contracts.models.conversations import Extent, extent_of
from toolbus_contracts.models.estimates import estimate
from toolbus_contracts.models.specs import read_spec

TEXT = "text-generation"
CHEAP = Price(per_million_input_tokens=1, per_million_output_tokens=2)
DEAR = Price(per_million_input_tokens=10, per_million_output_tokens=50)
ASKED = {"prompt": "語" * 1000, "max_output_tokens": 100}


def spec(price, capability=TEXT, **options):
    parameters = ["max_output_tokens"] if capability == TEXT else []
    model = Model(
        print, provider="a", model="m", capabilities=[capability], parameters=parameters, **options, price=price
    )
    return model.spec()


def estimated(input, *specs, earlier=None):
    return estimate(specs, specs[0].capabilities[0], input, extent_of(input, earlier))


def test_an_estimate_allows_a_token_for_each_byte_at_the_dearest_price():
    found = estimated(ASKED, spec(CHEAP), spec(DEAR))
    assert 3100 < found.tokens < 3500
    assert found.cost == pytest.approx(((found.tokens - 100) * 10 + 100 * 50) / 1e6)


def test_earlier_turns_and_their_images_count():
    first, later = (estimated(ASKED, spec(CHEAP), earlier=each) for each in (None, Extent(size=70_000, images=1)))
    assert later.tokens - first.tokens == 70_000 + 50_000


def test_what_is_not_known_is_never_taken_for_zero():
    unpriced = estimated(ASKED, spec(CHEAP), spec(None))
    assert (unpriced.cost, unpriced.tokens > 0, "has no price" in unpriced.why_unknown) == (None, True, True)
    unbounded = estimated({"prompt": "p"}, spec(CHEAP, max_output_tokens=9), spec(CHEAP))
    assert (unbounded.cost, unbounded.tokens, "max_output_tokens" in unbounded.why_unknown) == (None, None, True)
    assert estimated({"prompt": "p"}, spec(CHEAP, max_output_tokens=9)).cost > 0
    by_minute = spec(Price(per_audio_minute=1), "automatic-speech-recognition")
    assert estimated({"references": {"source": ["a"]}}, by_minute).cost is None
    assert estimated(ASKED, spec(Price())).cost is None
    assert estimated({"prompt": "p"}, spec(Price(per_million_input_tokens=0, per_million_output_tokens=0))).cost == 0


def test_media_is_estimated_by_its_characters_or_its_number():
    assert estimated({"text": "x" * 1000}, spec(Price(per_million_characters=15), "text-to-speech")).cost == 0.015
    assert estimated({"prompt": "p", "n": 3}, spec(Price(per_asset=0.25), "text-to-image")).cost == 0.75


def test_a_negative_price_is_refused_in_code_and_in_a_spec():
    with pytest.raises(ConfigError, match="at least 0"):
        Price(per_asset=-1)
    with pytest.raises(msgspec.ValidationError, match="at least 0"):
        read_spec(msgspec.to_builtins(spec(None)) | {"price": {"per_asset": -1}})
