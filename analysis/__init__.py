"""GPU traces in, time per stage and step out. Needs neither torch nor a GPU.

from profile_run.analysis import compare, render, report

report("trace.sqlite").stages  # a DataFrame
print(render(compare("before.sqlite", "after.sqlite"), "markdown"))
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import InputError

if TYPE_CHECKING:
    from .comparison import Comparison, compare
    from .kinds import KINDS
    from .model import Trace
    from .readers import read_trace
    from .rendering import render
    from .reporting import Report, report
    from .saved_run import save_run

__all__ = [
    "KINDS",
    "Comparison",
    "InputError",
    "Report",
    "Trace",
    "compare",
    "read_trace",
    "render",
    "report",
    "save_run",
]

# Imported on first use, so that `profile-run --help` can have InputError without numpy.
_MODULES = {
    "KINDS": "kinds",
    "Comparison": "comparison",
    "Report": "reporting",
    "Trace": "model",
    "compare": "comparison",
    "read_trace": "readers",
    "render": "rendering",
    "report": "reporting",
    "save_run": "saved_run",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_MODULES[name]}", __name__), name)
