"""Numbers and counts as they appear in sentences and tables."""


def counted(count: float, noun: str, plural: str | None = None) -> str:
    """`counted(1, "step")` is "1 step"; `counted(1200, "copy", "copies")` is "1,200 copies"."""
    return f"{number(count)} {noun if count == 1 else plural or noun + 's'}"


def number(value: float) -> str:
    """A count, or a mean of counts: one decimal, unless it is whole."""
    return f"{value:,.0f}" if value == round(value) else f"{value:,.1f}" if value >= 0.1 else f"{value:.1g}"


def milliseconds(value: float) -> str:
    return milliseconds_format(value).format(value)


def milliseconds_format(largest: float) -> str:
    """One format for a column: three decimals, or four where a whole step is under a millisecond."""
    return "{:,.4f}" if 0 < largest < 1 else "{:,.3f}"


def signed_percent(value: float) -> str:
    return "0.0%" if abs(value) < 0.05 else f"{value:+,.1f}%".replace("-", "−")
