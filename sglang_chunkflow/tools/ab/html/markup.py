"""Builds HTML and SVG. A plain string is always text, so nothing in a report becomes markup."""

from collections.abc import Iterable, Sequence
from html import escape

from sglang_chunkflow.tools.text import printable


class Markup(str):
    """Text that is already HTML, and is not escaped again."""


def tag(name: str, classes: str = "", *children: str, **attributes: object) -> Markup:
    """An underscore in an attribute's name stands for a hyphen."""
    pairs = {"class": classes, **attributes} if classes else attributes
    opening = "".join(f' {key.replace("_", "-")}="{_text(value)}"' for key, value in pairs.items())
    inside = "".join(child if isinstance(child, Markup) else _text(child) for child in children)
    return Markup(f"<{name}{opening}>{inside}</{name}>")


def _text(value: object) -> str:
    return escape(printable(str(value)))


def table(header: Sequence[str], rows: Iterable[Sequence[str]], classes: str = "") -> Markup:
    def line(name: str, *values: str) -> Markup:
        # A narrow screen shows each cell under its own title.
        titled = zip(header[1:], values, strict=True)
        cells = (tag("td", "", value, data_title=title) for title, value in titled)
        return tag("tr", "", tag("th", "", name, scope="row"), *cells)

    head = tag("thead", "", tag("tr", "", *(tag("th", "", title, scope="col") for title in header)))
    body = tag("tbody", "", *(line(*row) for row in rows))
    return tag("div", "scroll", tag("table", classes, head, body))


def bullets(lines: Iterable[str], classes: str = "") -> Markup:
    return tag("ul", classes, *(tag("li", "", line) for line in lines))
