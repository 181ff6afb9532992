import html
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolbus.console.exact import HIDDEN, LOOKALIKE, ExactJson, exact_text
from toolbus.console.plots import percentile
from toolbus_contracts.queries import LATENCY_BANDS

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
)


def read_back(markup: str) -> str:
    spelled = re.sub(r"<mark>U\+(\w+)</mark>", lambda found: chr(int(found[1], 16)), markup)
    return html.unescape(re.sub(r"</?(span[^>]*|bdi|u|b|i)>", "", spelled))


@given(values, st.booleans())
@settings(max_examples=300, derandomize=True, deadline=None)
def test_what_is_shown_is_the_same_value_and_all_of_it_is_visible(value, only_ascii):
    shown = str(ExactJson(json.dumps(value, ensure_ascii=only_ascii).encode()).html)
    assert json.loads(read_back(shown)) == value
    assert shown.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "char", "\u202e\u2066\u200b\u200f\u061c\u00ad\u00a0\ufeff\u2028\u3164\u2800\ufe0f\U000e0041\x7f\x85", ids=ascii
)
def test_a_hidden_character_is_shown_by_its_code(char):
    shown = ExactJson(f'{{"a{char}":"b{char}"}}'.encode())
    assert shown.html.count(f"<mark>U+{ord(char):04X}</mark>") == 2
    assert shown.warnings == [HIDDEN]


def test_a_pile_of_marks_cannot_cover_other_lines():
    assert exact_text("e" + "\u0301" * 50).count("<mark>") == 47


def test_a_mixed_word_is_pointed_out_and_ordinary_languages_are_not():
    assert ExactJson('"p\u0430ypal.com"'.encode()).warnings == [LOOKALIKE]
    ordinary = "Grüße, Việt Nam, 你好 iPhone, नमस्ते, שָׁלוֹם, مرحبا, 👍\nПривет, Ελλάδα"  # noqa: RUF001
    assert ExactJson(json.dumps(ordinary, ensure_ascii=False).encode()).warnings == []


def test_a_number_keeps_its_spelling():
    numbers = ["123456789012345678901234567890", "-10000.50", "1e400"]
    assert read_back(str(ExactJson(f"[{','.join(numbers)}]".encode()).html)).replace(",", "").split()[1:-1] == numbers


def test_a_percentile_lies_in_the_band_that_holds_it():
    latencies = [0] * (len(LATENCY_BANDS) + 1)
    assert percentile(latencies, 0.5) is None
    latencies[LATENCY_BANDS.index(0.01)], latencies[LATENCY_BANDS.index(1)], latencies[-1] = 90, 8, 2
    assert 0.005 < percentile(latencies, 0.5) < 0.01
    assert 0.5 < percentile(latencies, 0.95) < 1
    assert percentile(latencies, 0.99) == LATENCY_BANDS[-1]
