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
    from .executors import dask_cluster
    from .history import History, stage_history
    from .kinds import KINDS
    from .model import Trace
    from .perfetto import perfetto_step
    from .readers import read_trace
    from .rendering import render
    from .reporting import Report, report
    from .saved_run import save_run

__all__ = [
    "KINDS",
    "Comparison",
    "History",
    "InputError",
    "Report",
    "Trace",
    "compare",
    "dask_cluster",
    "perfetto_step",
    "read_trace",
    "render",
    "report",
    "save_run",
    "stage_history",
]

# Imported on first use, so that `profile-run --help` can have InputError without numpy.
_MODULES = {
    "KINDS": "kinds",
    "Comparison": "comparison",
    "History": "history",
    "Report": "reporting",
    "Trace": "model",
    "compare": "comparison",
    "dask_cluster": "executors",
    "perfetto_step": "perfetto",
    "read_trace": "readers",
    "render": "rendering",
    "report": "reporting",
    "save_run": "saved_run",
    "stage_history": "history",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_MODULES[name]}", __name__), name)
