"""Strict JSON in and out: parsing an input, its fingerprint, and encoding values without losing any."""

import codecs
import hashlib
import json
import math
import re
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from typing import Any, NoReturn

import msgspec

from toolbus_contracts.calls import MAX_CLAIMS_BYTES
from toolbus_contracts.errors import Failure, failure
from toolbus_contracts.values.forms import simplified
from toolbus_contracts.values.records import may_hold_pydantic_dataclass, with_pydantic_dumped
from toolbus_contracts.values.tables import as_object

MAX_CLAIMS_DEPTH = 32


class InputProblem(ValueError):
    """An input that is refused. The text is safe to show and says what to fix."""

    def __init__(self, message: str, code: str = "invalid-input") -> None:
        super().__init__(message)
        self.failure: Failure = failure(code, message)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    built = dict(pairs)
    if len(built) != len(pairs):
        seen: set[str] = set()
        for name, _ in pairs:
            if name in seen:
                raise InputProblem(f"The key {name[:80]!r} appears twice in one object.")
            seen.add(name)
    return built


def _number(text: str) -> float | int:
    """A whole number becomes an exact int however it is spelled, so `1.0` is `1`."""
    approximate = float(text)
    if approximate % 1.0 > 0.0:
        return approximate
    if math.isinf(approximate):
        raise InputProblem(f"The number {text[:40]} is too large.")
    exact = Decimal(text)
    if exact != (whole := int(exact)):
        raise InputProblem(f"The number {text[:40]} has too many digits to keep its fraction.")
    return whole


def _constant(name: str) -> NoReturn:
    raise InputProblem(f"{name} is not a JSON number.")


def _check_decimal(number: Decimal | msgspec.Raw) -> None:
    if isinstance(number, Decimal) and not number.is_finite():
        raise ValueError(f"{number} is not a number")


_decode = msgspec.json.Decoder(float_hook=_number).decode
_parse_to_explain = json.JSONDecoder(object_pairs_hook=_object, parse_float=_number, parse_constant=_constant).decode
_encode = msgspec.json.Encoder().encode
_to_builtins = partial(msgspec.to_builtins, enc_hook=simplified, builtin_types=[Decimal, datetime, msgspec.Raw])
# Escapes in JSON text: a whole surrogate pair, half of one, or anything else, such as a backslash before a `u`.
_ESCAPE = re.compile(
    rb"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|(\\u[dD][89a-fA-F][0-9a-fA-F]{2})|\\."
)
_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NO_MARKS = bytes(set(range(256)) - set(b'[]{}"'))
# How MessagePack begins a NaN or an infinity.
_PACKED_NON_FINITE = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")
# As a Decimal writes them. Two patterns with a plain start are found faster than one with a choice, or than with `in`.
_NAN, _INFINITY = re.compile(rb'NaN"'), re.compile(rb'Infinity"')
# A local time before 1980. Until then, some zones were off UTC by minutes and seconds.
_OLD_LOCAL_TIME = re.compile(rb"T(?<=(?:0\d\d|1[0-8]\d|19[0-7])\d-\d\d-\d\dT)[\d:.]+[+-]")
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def check_size(data: bytes | msgspec.Raw, max_bytes: int) -> None:
    if len(data) > max_bytes:
        raise InputProblem(f"The input has {len(data):,} bytes; the limit is {max_bytes:,}.", "input-too-large")


def _text_is_deeper(data: bytes, levels: int) -> bool:
    if len(data) <= 2 * levels:
        return False
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = data.translate(_BRACES_TO_BRACKETS, _NO_MARKS).replace(b'""', b"")
    # Those outside strings.
    brackets = b"".join(marks.split(b'"')[::2])
    while len(brackets) > 2 * levels > 0:
        # This takes away the innermost level, everywhere.
        brackets, levels = brackets.replace(b"[]", b""), levels - 1
    return len(brackets) > 2 * levels


def deeper_than(value: object, levels: int) -> bool:
    """Whether a decoded value is nested more than so many levels deep."""
    try:
        return _text_is_deeper(_encode(value), levels)
    except RecursionError:
        return True


def check_depth(data: bytes, levels: int) -> None:
    """For a text that is known to be JSON."""
    if _text_is_deeper(data, levels):
        raise _too_deep(levels)


def check_claims(claims: dict[str, Any]) -> None:
    """Claims are decoded by every actor and with every record, where deep nesting would exhaust the stack."""
    if _text_is_deeper(data := _encode(claims), MAX_CLAIMS_DEPTH):
        raise InputProblem(f"The claims are nested more than {MAX_CLAIMS_DEPTH} levels deep.", "input-too-large")
    if len(data) > MAX_CLAIMS_BYTES:
        raise InputProblem(f"The claims are over {MAX_CLAIMS_BYTES:,} bytes.", "input-too-large")


def parse_json(data: bytes, max_depth: int) -> Any:
    """Refuses what JSON readers disagree on: duplicate keys, NaN, infinities, half a character and deep nesting."""
    try:
        value = _decode(data)
    except RecursionError:
        raise _too_deep(max_depth) from None
    except (ValueError, ArithmeticError):
        raise _fault_in(data, max_depth) from None
    if type(value) is dict or type(value) is list:
        # Of two equal keys the decoder keeps one, so the value then has fewer colons than the text.
        again = _encode(value)
        if again != data and again.count(b":") != data.count(b":") + _escaped_colons(data):
            raise _fault_in(data, max_depth)
        check_depth(data, max_depth)
    return value


def _escaped_colons(data: bytes) -> int:
    return data.replace(b"\\\\", b"").lower().count(b"\\u003a") if b"\\" in data else 0


def _too_deep(max_depth: int) -> InputProblem:
    return InputProblem(f"The JSON is nested more than {max_depth} levels deep.", "input-too-large")


def _fault_in(data: bytes, max_depth: int) -> InputProblem:
    """What is wrong with a text that was refused. The standard library's parser is slower, but can say."""
    try:
        canonical(_parse_to_explain(data.decode()))
    except InputProblem as problem:
        return problem
    except RecursionError:
        return _too_deep(max_depth)
    except json.JSONDecodeError as error:
        if data.startswith(codecs.BOM_UTF8):
            return InputProblem("Not valid JSON: it starts with a byte order mark.")
        return InputProblem(f"Not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}.")
    except (ValueError, ArithmeticError):
        pass
    return InputProblem("Not valid JSON: it is not UTF-8, or a number has too many digits.")


def parse_input(data: bytes, max_bytes: int, max_depth: int) -> dict[str, Any]:
    check_size(data, max_bytes)
    value = parse_json(data, max_depth)
    if not isinstance(value, dict):
        raise InputProblem("$: the input must be a JSON object.")
    return value


def canonical(parsed: Any) -> bytes:
    """One spelling for a value that `parse_json` gave. Stored fingerprints depend on it, so it must never change."""
    try:
        return _encode_sorted(parsed)
    except UnicodeEncodeError:
        raise InputProblem("A string holds half of a Unicode surrogate pair.") from None


def fingerprint(canonical_input: bytes) -> str:
    return hashlib.sha256(canonical_input).hexdigest()


def whole_characters(text: str) -> str:
    """Half of a surrogate pair, as when an emoji was cut in two, becomes U+FFFD. UTF-8 cannot hold it."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def whole_json_text(text: str | bytes) -> bytes:
    """`whole_characters` for JSON text, where the half may be written as an escape."""
    data = whole_characters(text).encode() if isinstance(text, str) else text
    if b"\\ud" in data or b"\\uD" in data:
        return _ESCAPE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], data)
    return data


def _mended(value: Any) -> Any:
    """Plain values with whole characters, and with the keys None, True and False as `json.dumps` writes them.

    RFC 3339 has no seconds in an offset, and msgspec would round them. Such a time is given in UTC.
    """
    if isinstance(value, datetime) and (offset := value.utcoffset()) and offset.total_seconds() % 60:
        # `datetime.min` in such a zone stands for "never", and UTC has no earlier time.
        with suppress(OverflowError):
            return value.astimezone(UTC)
    if isinstance(value, str):
        return whole_characters(value)
    if isinstance(value, list | tuple):
        return [_mended(item) for item in value]
    if isinstance(value, dict):
        keys = [json.dumps(key) if key is None or isinstance(key, bool) else key for key in value]
        return as_object(
            [_mended(key) if isinstance(key, str | datetime) else key for key in keys], map(_mended, value.values())
        )
    return value


def check_finite(plain: Any) -> None:
    """Raises ValueError for a NaN or an infinity anywhere in plain values."""
    try:
        json.dumps(plain, allow_nan=False, skipkeys=True, default=_check_decimal)
    except ValueError:
        raise ValueError("it holds a NaN or an infinity; use None for a missing number") from None


def _may_hold_non_finite(value: Any) -> bool:
    """MessagePack keeps every float as it is, and is written much faster than `check_finite` walks a value."""
    try:
        return _PACKED_NON_FINITE.search(msgspec.msgpack.encode(value)) is not None
    except (TypeError, ValueError, OverflowError):
        return True


def to_json(value: Any) -> bytes:
    """Encode a Python value, or raise InputProblem. `values/forms.py` lists the types beyond msgspec's own."""
    try:
        try:
            data = _encode(value)
            if (
                may_hold_pydantic_dataclass(value, data)
                and (new := with_pydantic_dumped(value, simplified)) is not value
            ):
                data = _encode(value := new)
        except (TypeError, UnicodeEncodeError):
            # Converted just once, since an iterator cannot be read again.
            value = _to_builtins(with_pydantic_dumped(value, simplified))
            try:
                data = _encode(value)
            except (TypeError, UnicodeEncodeError):
                data = _encode(_mended(value))
        if _OLD_LOCAL_TIME.search(data):
            data = _encode(_mended(_to_builtins(value)))
        # msgspec writes NaN as null, or as a string if it is a Decimal. Only then is a second look needed.
        if (b"null" in data and _may_hold_non_finite(value)) or _NAN.search(data) or _INFINITY.search(data):
            # A datetime as a key has to be text here, or all below it would be passed over.
            check_finite(_to_builtins(value, builtin_types=[Decimal, msgspec.Raw]))
    except RecursionError:
        raise InputProblem("The value is nested too deeply.", "input-too-large") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise InputProblem(f"Not JSON: {error}.") from None
    return data
