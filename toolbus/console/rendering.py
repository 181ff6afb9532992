"""The templates' environment. Every text that a template prints is escaped, and its hidden characters are shown."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jinja2
import msgspec
from markupsafe import Markup

from toolbus.console.exact import ExactJson, exact_lines, exact_text
from toolbus.console.story import is_null
from toolbus_contracts.tools import SESSION


def duration(seconds: float) -> str:
    for limit, unit, size in ((0.9995, "ms", 0.001), (120, "s", 1), (7200, "min", 60), (172_800, "h", 3600)):
        if seconds < limit:
            return f"{amount(max(seconds, 0) / size)} {unit}"
    return f"{amount(seconds / 86_400)} days"


def amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{amount(count / 1024**power)} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def moment(at: float) -> Markup:
    """In UTC, until the page's script rewrites it in the reader's own zone."""
    when = datetime.fromtimestamp(at, UTC)
    return Markup(f'<time datetime="{when:%Y-%m-%dT%H:%M:%SZ}">{when:%Y-%m-%d %H:%M:%S} UTC</time>')


def filled(name: str) -> str:
    """A lane or business id. Once filled in, it is stored as a list of its parts."""
    if name == SESSION:
        return "one for each session"
    try:
        return "".join(msgspec.json.decode(name, type=list[str]))
    except msgspec.DecodeError:
        return name


def query(values: dict[str, str | None], **changes: str | None) -> str:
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
    "duration": duration,
    "exact_json": lambda value: ExactJson(msgspec.json.encode(value)),
    "filled": filled,
    "lines": exact_lines,
    "moment": moment,
    "query": query,
    "size": size,
}
_templates.tests["null"] = is_null


def render(template: str, values: dict[str, Any]) -> str:
    return _templates.get_template(template).render(values)
