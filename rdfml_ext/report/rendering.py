"""Filling in a template, which escapes all text, and writing the page."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from rdfml_ext._support import ranks
from rdfml_ext._support.file_kinds import PAGE, check_replaceable
from rdfml_ext._support.files import write_atomically


def _inline(image: bytes, kind: str = "png") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True
)
_templates.filters["inline"] = _inline
_templates.filters["percent"] = "{:.0%}".format


def render(template: str, /, **values: Any) -> str:
    return _templates.get_template(template).render(**values)


def write_page(path: Path, page: str) -> None:
    def write() -> None:
        check_replaceable(path, PAGE)
        write_atomically(path, page.encode(errors="replace"))

    ranks.on_first_rank(write)
