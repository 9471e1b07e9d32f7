"""The Jinja environment for evidence pages, notices, mail and the portal."""

import math
from datetime import UTC, datetime

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from scanner.text import escape_control_characters
from watermarking.keys import protocol
from watermarking.results.verdicts import CONCLUSIVE_LOG10_P


def render_template(template: str, /, **context: object) -> str:
    """Render `template`, a path under templates/, with the variables in `context`."""
    return _ENVIRONMENT.get_template(template).render(context)


def format_utc(timestamp: datetime) -> str:
    """Format `timestamp` in UTC, to the minute."""
    return timestamp.astimezone(UTC).isoformat(" ", "minutes").replace("+00:00", " UTC")


def _format_exponent(log10_p: float) -> str:
    """Format -`log10_p`, rounded down so that a page never overstates the evidence."""
    return f"{math.floor(-log10_p):,}"


_ENVIRONMENT = Environment(
    loader=PackageLoader("templates", "."),
    autoescape=select_autoescape(disabled_extensions=("txt",), default=True),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
    finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
)
_ENVIRONMENT.filters.update(utc=format_utc, exponent=_format_exponent, thousands="{:,}".format)
_ENVIRONMENT.globals.update(protocol=protocol, CONCLUSIVE_LOG10_P=CONCLUSIVE_LOG10_P)
