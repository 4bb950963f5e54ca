"""The command line. A command is one library call plus printing, and imports what it needs only when it runs."""

import io
import logging
import signal
import sys

import typer

from profile_run.analysis import InputError

from . import run_commands, terminal, trace_commands
from .options import BAD_INPUT

app = typer.Typer(
    help="What a change did to GPU time, stage by stage.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # rich's help takes longer to import than everything else together
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command()(run_commands.demo)
app.command("list")(run_commands.list_catalog)
app.command()(run_commands.fusion)
app.command()(run_commands.serve)
app.command(context_settings={"allow_interspersed_args": False})(run_commands.capture)
app.command()(trace_commands.report)
app.command()(trace_commands.compare)
app.command()(trace_commands.history)
app.command()(trace_commands.export)
app.command()(run_commands.bench)
app.command()(run_commands.doctor)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error does
    logging.getLogger("profile_run").addHandler(terminal.WarningHandler())
    for ending in (signal.SIGTERM, signal.SIGHUP):  # treated as Ctrl-C, so that a capture is stopped and kept
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, signal.default_int_handler)
    try:
        app(prog_name="profile-run")
    except (InputError, OSError) as error:
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        terminal.say(f"error: {cause}", "red")
        sys.exit(BAD_INPUT)
