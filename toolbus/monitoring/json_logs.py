"""Logs as one JSON object a line."""

import json
import logging
import sys
from datetime import UTC, datetime

from toolbus_actors.runtime.tracing import current_job

_FIELDS = ("call_id", "event", "app", "tool", "code")


class JsonFormatter(logging.Formatter):
    """A line that is logged while a tool runs gets that call's id, whichever logger it comes from."""

    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if job := current_job.get():
            line |= {"call_id": job.call_id, "app": job.app, "tool": job.tool, "attempt": job.attempt}
        line |= {name: value for name in _FIELDS if (value := getattr(record, name, None)) is not None}
        # Another thread may be in the middle of importing it.
        current_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
        if current_span and (span := current_span().get_span_context()).is_valid:
            line |= {"trace_id": f"{span.trace_id:032x}", "span_id": f"{span.span_id:016x}"}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)
