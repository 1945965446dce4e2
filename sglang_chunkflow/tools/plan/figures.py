"""Numbers, as a plan prints them."""

from sglang_chunkflow.units import GIB


def gib(nbytes: int) -> str:
    return f"{nbytes / GIB:.1f}"


def ms(milliseconds: float) -> str:
    return f"{milliseconds:,.0f}" if milliseconds >= 100 else f"{milliseconds:.1f}"


def seconds(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def duration(value: float) -> str:
    longer = f"{value / 60:.0f} min" if value < 7200 else f"{value / 3600:,.1f} h"
    return f"{seconds(value)} s" + f" ({longer})" * (value >= 120)


def counted(count: float, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
