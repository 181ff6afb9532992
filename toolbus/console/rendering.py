"""The templates' environment. Every text that a template prints is escaped, and its hidden characters are shown."""

from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jinja2
import msgspec
from markupsafe import Markup

from toolbus.console.difference import Difference
from toolbus.console.exact import ExactJson, exact_lines, exact_name, exact_text
from toolbus.console.story import is_null
from toolbus_contracts.limits import format_amount
from toolbus_contracts.queries import GLIMPSE_CHARS
from toolbus_contracts.tools import SESSION

# A flow may sleep for longer than the calendar goes.
_LAST_MOMENT = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


def duration(seconds: float) -> str:
    """Such as "63 s"."""
    for limit, unit, size in ((0.9995, "ms", 0.001), (120, "s", 1), (7200, "min", 60), (172_800, "h", 3600)):
        if seconds < limit:
            return f"{amount(max(seconds, 0) / size)} {unit}"
    return f"{amount(seconds / 86_400)} days"


def exact_amount(value: Decimal | int) -> str:
    """Every digit of a sum of money or a limit's count, with commas between thousands."""
    return f"{Decimal(format_amount(Decimal(value))):,f}"


def amount(value: float) -> str:
    """Rounded, for counts and plots."""
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def size(count: int) -> str:
    """Such as "4.9 KiB"."""
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{amount(count / 1024**power)} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def moment(at: float) -> Markup:
    """In UTC, until the page's script rewrites it in the reader's own zone."""
    when = datetime.fromtimestamp(min(at, _LAST_MOMENT), UTC)
    return Markup(f'<time datetime="{when:%Y-%m-%dT%H:%M:%SZ}">{when:%Y-%m-%d %H:%M:%S} UTC</time>')


def glimpse(value: msgspec.Raw, chars: int = GLIMPSE_CHARS) -> str:
    """The start of stored JSON."""
    text = bytes(memoryview(value)[: 4 * chars + 4]).decode(errors="ignore")
    return text if len(text) <= chars else f"{text[: chars - 1]}…"


def lane(name: str) -> str:
    """A lane's pattern in words."""
    return "one for each session" if name == SESSION else name


def query(values: dict[str, str | None], **changes: str | None) -> str:
    """The query of an address, without empty values."""
    return "?" + urlencode({name: value for name, value in (values | changes).items() if value})


def _shown(value: Any) -> Any:
    """A form's field must keep its text as it is, so it is printed with `|e`."""
    return exact_text(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    finalize=_shown,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= {
    "amount": amount,
    "difference": lambda before, after: Difference(bytes(before), bytes(after)),
    "duration": duration,
    "exact_amount": exact_amount,
    "exact_json": lambda value: ExactJson(msgspec.json.encode(value)),
    "glimpse": glimpse,
    "json_text": lambda text: ExactJson(text.encode()),
    "lane": lane,
    "lines": exact_lines,
    "moment": moment,
    "name": exact_name,
    "query": query,
    "size": size,
}
_templates.tests["null"] = is_null


def render(template: str, values: dict[str, Any]) -> str:
    """A whole page."""
    return _templates.get_template(template).render(values)
