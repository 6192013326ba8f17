"""The `vlip` command. An error that the user can correct is printed as one line on stderr."""

import os
import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from vlip import __version__
from vlip.tools.commands import (
    diagnostics,
    ground_truth,
    offline,
    streaming,
    subscribers,
    training,
)
from vlip.tools.console.messages import format_for_command_line, print_log_messages

STDOUT_DESCRIPTOR = 1
COMMANDS = (  # in the order of --help
    streaming.stream,
    streaming.replay,
    streaming.echo,
    streaming.keys,
    subscribers.view,
    subscribers.bridge,
    offline.infer,
    offline.simulate,
    offline.reconstruct,
    offline.align,
    training.fit,
    training.calibrate,
    training.compile,
    training.evaluate,
    ground_truth.convert,
    ground_truth.pair,
    ground_truth.collect,
    ground_truth.orient,
    diagnostics.info,
    diagnostics.bench,
    diagnostics.selftest,
)

app = typer.Typer(
    help="Posterior samples, poses and calibrated uncertainty from raw sensor frames.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in COMMANDS:
    app.command()(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"vlip {__version__}")
        raise typer.Exit


@app.callback()
def _accept_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Declare the options that precede a command. Their callbacks act on them."""


def run_command_line(arguments: Sequence[str]) -> int:
    """Run `vlip` with `arguments`, which exclude the program's name, and return the exit status."""
    log_stream = sys.stderr if "--json" in arguments else sys.stdout
    try:
        with print_log_messages(log_stream):
            exit_status = app(list(arguments) or ["--help"], "vlip", standalone_mode=False)
        sys.stdout.flush()
        return exit_status or 0
    except BrokenPipeError:
        _discard_stdout()
        return 0
    except SystemExit as error:
        if not isinstance(error.__context__, BrokenPipeError):  # Typer converts it to SystemExit
            raise
        _discard_stdout()
        return 0
    except typer.TyperException as error:
        message = f"{error.format_message().rstrip('.')}; see --help"
    except (OSError, ValueError, RuntimeError, ModuleNotFoundError) as error:
        message = str(error)
    except MemoryError as error:
        message = f"out of memory ({error}); use fewer frames or samples"
    print(f"vlip: {format_for_command_line(message)}", file=sys.stderr)
    return 1


def main() -> None:
    """Run the `vlip` console script."""
    _interrupt_on_termination()
    sys.exit(run_command_line(sys.argv[1:]))


def main_stream() -> None:
    """Run the `vlip-stream` console script, which is an alias of `vlip stream`."""
    sys.exit(run_command_line(["stream", *sys.argv[1:]]))


def _interrupt_on_termination() -> None:
    """Treat SIGTERM and SIGHUP like Ctrl-C, so that a command removes its temporary files."""
    for signal_number in signal.Signals:
        # A signal that is ignored, as SIGHUP is under nohup, stays ignored.
        is_terminating = signal_number.name in ("SIGTERM", "SIGHUP")
        if is_terminating and signal.getsignal(signal_number) == signal.SIG_DFL:
            signal.signal(signal_number, signal.default_int_handler)


def _discard_stdout() -> None:
    """Redirect stdout to the null device, so that the flush at exit cannot hit a closed pipe."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), STDOUT_DESCRIPTOR)
