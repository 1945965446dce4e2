"""What the plots share. Widths are percentages, so text keeps its size on any screen."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from sglang_chunkflow.tools.ab.html.markup import Markup, bullets, tag

LANE_PX = 24
_MAX_INTERVALS = 6


@dataclass(frozen=True)
class Scale:
    """The range of values that a plot's axis covers."""

    low: float
    high: float

    @classmethod
    def from_zero(cls, *values: float) -> "Scale":
        """With a margin, so that no mark sits on the edge."""
        return cls(0, 1.06 * max((v for v in values if 0 < v < math.inf), default=1))

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)

    def at(self, value: float) -> str:
        return f"{self.share(value):.3%}"

    def ticks(self) -> list[float]:
        least = (self.high - self.low) / _MAX_INTERVALS
        power = 10 ** math.floor(math.log10(least))
        step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= least)
        first, last = math.ceil(self.low / step), math.floor(self.high / step)
        return [count * step for count in range(first, last + 1)]


def svg(height: int, description: str, *marks: str) -> Markup:
    return tag("svg", "", *marks, width="100%", height=height, role="img", aria_label=description)


def bar(scale: Scale, kind: str, start: float, end: float, hint: str) -> Markup:
    width = f"{max(scale.share(end) - scale.share(start), 0):.3%}"
    title = tag("title", "", hint)
    return tag("rect", kind, title, x=scale.at(start), width=width, y=3, height=LANE_PX - 6)


def upright(scale: Scale, kind: str, value: float, top: int = 0, bottom: int = LANE_PX) -> Markup:
    return tag("line", kind, x1=scale.at(value), x2=scale.at(value), y1=top, y2=bottom)


def lane(scale: Scale, name: str, value: str, *marks: str, height: int = LANE_PX) -> Markup:
    """One row of a plot. Its label is HTML, which wraps where SVG text would not."""
    rules = (upright(scale, "rule", tick) for tick in scale.ticks())
    label = tag("div", "label", tag("span", "", name), tag("span", "value", value))
    return tag("div", "lane", label, svg(height, f"{name}: {value}", *rules, *marks))


def axis(scale: Scale, title: str) -> Markup:
    ticks = (tag("text", "middle", f"{t:g}", x=scale.at(t), y=14) for t in scale.ticks())
    return svg(36, title, *ticks, tag("text", "middle", title, x="50%", y=31))


def legend(names: Mapping[str, str]) -> Markup:
    keys = (tag("span", "", tag("i", kind), name) for kind, name in names.items())
    return bullets(keys, "legend")


def figure(title: str, caption: str, *parts: str) -> Markup:
    return tag("figure", "", tag("h3", "", title), *parts, tag("figcaption", "", caption))
