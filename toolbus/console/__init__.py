"""The web console for operators."""

from toolbus.console.server import serve_console as serve_console
