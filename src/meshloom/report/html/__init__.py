"""report.html: one file, with its styles, pictures and one small script inline."""

import hashlib
from base64 import b64encode
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from meshloom.errors import printable
from meshloom.report.document import Report
from meshloom.report.html.chapters import chapters
from meshloom.report.html.pareto import sweep_chapter
from meshloom.report.sweep import Sweep


def page(report: Report | Sweep) -> str:
    return _render("page.html.j2", report)


def fragment(report: Report | Sweep) -> str:
    """The page's content, for a notebook's cell. Every style applies only inside its root element."""
    return _render("report.html.j2", report)


def _render(template: str, report: Report | Sweep) -> str:
    content = [sweep_chapter(report)] if isinstance(report, Sweep) else chapters(report)
    sweep = report.id if isinstance(report, Sweep) else None
    script = (files(__name__) / "templates" / "page.js").read_text()
    allowed = b64encode(hashlib.sha256(script.encode()).digest()).decode()  # so the page runs no other
    return (
        _templates()
        .get_template(template)
        .render(chapters=content, sweep=sweep, script=Markup(script), allowed=allowed)
    )


@cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        finalize=_spelled_out,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _spelled_out(value: Any) -> Any:
    """What a macro made is a subclass of str, and is left alone."""
    return printable(value) if type(value) is str and not value.isprintable() else value
