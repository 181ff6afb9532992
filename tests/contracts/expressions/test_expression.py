"""Conditions mean what the CEL specification says.

The cases follow the examples in its language definition and in that of the strings extension.
"""

import pytest

from toolbus_contracts.effort import Costly, quickly
from toolbus_contracts.expressions.expression import Expression, ExpressionFailed

AT = "timestamp('2009-02-13T23:31:30Z')"


def value(source, **values):
    return Expression(source, dict.fromkeys(values, "dyn")).evaluate(values)


def test_each_documented_function_gives_what_the_specification_says():
    examples = {
        "timestamp('2024-05-01T12:00:00+09:00').getHours()": 3,
        "timestamp('2024-01-01T12:00:00+09:00').getHours('Europe/Paris')": 4,
        f"[{AT}.getFullYear(), {AT}.getMonth(), {AT}.getDate(), {AT}.getDayOfMonth()]": [2009, 1, 13, 12],
        f"[{AT}.getDayOfWeek(), {AT}.getDayOfYear(), {AT}.getMinutes(), {AT}.getSeconds()]": [5, 43, 31, 30],
        f"[{AT}.getDate('Australia/Sydney'), {AT}.getHours('02:00'), {AT}.getMinutes('Asia/Kathmandu')]": [14, 1, 16],
        "timestamp('2009-02-13T23:31:20.123456789Z').getMilliseconds()": 123,
        f"[string({AT} + duration('240s')), string(int({AT}))]": ["2009-02-13T23:35:30Z", "1234567890"],
        "[duration('10000s').getHours(), duration('3730s').getMinutes(), duration('1m30s').getSeconds()]": [2, 62, 90],
        "string(duration('1m1ms'))": "60.001s",
        "[size('πέντε'), size(b'\\xF0\\x9F\\xA4\\xAA'), size([1, 2]), {'a': 1}.size()]": [5, 4, 2, 1],
        "['hubba'.contains('ubb'), 'hubba'.startsWith('hu'), 'hubba'.endsWith('ub')]": [True, True, False],
        "['hubba'.matches('ubb'), matches('grey', '^gr(a|e)y$'), 'abc'.matches('^b')]": [True, True, False],
        "[int(3.9), int(-3.9), int('123'), int(5u), 7 / 2, -7 / 2, -3 % 5]": [3, -3, 123, 5, 3, -3, -3],
        "[double(10), double('3.14'), 7.0 / 2.0]": [10.0, 3.14, 3.5],
        "[string(123), string(-4.5), string(true), string(b'abc')]": ["123", "-4.5", "true", "abc"],
        "[bool('TRUE'), uint(3.14) == 3u, bytes('a') == b'a', type(1) == int, type(dyn(1.0)) == double]": [True] * 5,
        "[1 < 1.5, 2 == 2.0, 3u >= 3, 3 in [3.0], 'a' in {'a': 1}, has({'a': 1}.a)]": [True] * 6,
        "[[1, 2, 3].all(x, x > 0), [].exists(x, x > 0), [1, 2, 2].exists_one(x, x == 2)]": [True, False, False],
        "[[1, 2, 3].map(x, x * 2), [1, 2, 3].map(x, x > 1, x * 2), [1, 2].filter(x, x > 1)]": [[2, 4, 6], [4, 6], [2]],
        "[1 / 0 > 0 || true, false && 1 / 0 > 0, [0, -1].all(x, 1 / x > 0)]": [True, False, False],
        "['TacoCÆt X'.lowerAscii(), 'TacoCλt'.upperAscii(), ' \\ttrim\\n '.trim()]": [
            "tacocÆt x",
            "TACOCλT",
            "trim",
        ],
        "['a b c'.split(' '), 'a b c'.split(' ', 2), 'a b c'.split(' ', 0)]": [["a", "b", "c"], ["a", "b c"], []],
        "['he he'.replace('he', 'we'), 'he he'.replace('he', 'we', 1)]": ["we we", "we he"],
        "['tacocat'.substring(4), 'ta©o©λT'.substring(2, 6), ['a', 'b'].join('-')]": ["cat", "©o©λ", "a-b"],
        "[min([3, 1.5]), max(1, 7, 2), [1, 2].sum(), sum([]), sum([0.1, 0.2, 0.3])]": [
            1.5,
            7,
            3,
            0,
            0.6,
        ],
    }
    assert {source: repr(value(source)) for source in examples} == {k: repr(v) for k, v in examples.items()}


@pytest.mark.parametrize(
    "source",
    [
        *("9223372036854775807 + 1", "1 % 0", "int(1e99)", "uint(-1)", "dyn(1) + 1.0", "[1][1]", "{'a': 1}.b"),
        *("timestamp('2024-05-01T12:00:00')", f"{AT}.getHours('Europe/Pariss')", "'tacocat'.substring(40)"),
        *("min([])", "sum([true])", "max([1, 'a'])", "sum([9223372036854775807, 9223372036854775807, 9])"),
    ],
)
def test_what_the_specification_calls_an_error_gives_no_value(source):
    with pytest.raises(ExpressionFailed):
        value(source)


@pytest.mark.parametrize("to", ["a@example.org\0@evil.example", ["\\\0"], {"a\0b": 1}])
def test_a_text_is_never_judged_by_the_part_before_a_nul(to):
    with pytest.raises(ExpressionFailed, match="U\\+0000"):
        value("to.endsWith('@example.org')", to=to)
    assert value("size(to)", to="\\u0000") == 6


@pytest.mark.parametrize(
    ("source", "quick", "slow"),
    [
        ("size(x)", [1] * 5000, [1] * 12_000),
        ("x.filter(n, n > 0)", [1] * 100, [1] * 1000),
        ("x.all(a, x.all(b, a == b))", [1] * 20, [1] * 100),
    ],
)
def test_only_what_is_sure_to_be_quick_is_evaluated_inline(source, quick, slow):
    expression = Expression(source, {"x": "dyn"})
    assert quickly(lambda: expression.evaluate({"x": quick}))
    with pytest.raises(Costly):
        quickly(lambda: expression.evaluate({"x": slow}))
    with pytest.raises(Costly):
        quickly(lambda: value("'a'.matches(x)", x="a"))
