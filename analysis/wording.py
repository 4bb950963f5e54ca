"""Numbers, counts and names as they appear in sentences and tables."""

from .rules import StagePath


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


def distinct_name(path: StagePath, paths: list[StagePath]) -> str:
    """Its last name, after the nearest parent that tells it from the others of that name."""
    namesakes = [other for other in paths if other[-1] == path[-1] and other != path]
    for length in range(2, len(path) + 1) if namesakes else ():
        if all(other[-length:] != path[-length:] for other in namesakes):
            return f"{path[-length]} / {path[-1]}"
    return path[-1]
