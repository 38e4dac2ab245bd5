"""The `jaxrec` command. Commands import JAX and NumPy only when they run, so that `--help` is fast."""

import atexit
import errno
import gc
import sys
from contextlib import suppress
from importlib import import_module
from typing import Annotated

import typer

from jaxrec.cli.compilation_cache import enable_compilation_cache
from jaxrec.cli.messages import log_to_stderr, translate_parameters
from jaxrec.cli.options import expand_groups
from jaxrec.errors import InputError
from jaxrec.version import __version__

COMMAND_NAMES = (
    *("inspect", "compare", "tune", "train", "evaluate"),
    *("recommend", "predict", "similar", "generate", "export"),
    *("models", "download", "reproduce"),
)
"""In the order of `--help`. Each is a function in the module of the same name in `commands`."""

app = typer.Typer(
    add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
)
for name in COMMAND_NAMES:
    app.command()(expand_groups(getattr(import_module(f"jaxrec.cli.commands.{name}"), name)))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"jaxrec {__version__}")
        raise typer.Exit


VersionFlag = Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")]


@app.callback()
def _initialize(version: VersionFlag = False) -> None:
    """Fast recommenders for implicit feedback."""
    enable_compilation_cache()


def main(arguments: list[str] | None = None) -> None:
    """Runs a command. Invalid input or a full disk exits with status 2 and no traceback."""
    if arguments is None:
        arguments = sys.argv[1:]
        # Traversing the objects of JAX's modules, during imports and again at exit, would take half a second.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
    try:
        try:
            with log_to_stderr(arguments):
                app(arguments, prog_name="jaxrec")
        finally:
            sys.stdout.flush()
    except InputError as error:
        print(f"Error: {translate_parameters(str(error), arguments)}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            print(f"Error: Cannot write {error.filename or 'the output'}: {error.strerror}.", file=sys.stderr)
        elif error.errno != errno.EPIPE:
            raise
        with suppress(OSError):  # Otherwise Python flushes it again at exit.
            sys.stdout.close()
        sys.exit(2)
