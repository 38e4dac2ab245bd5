"""Translation of the Python parameters in library messages into command-line flags.

The library writes a parameter in backticks: `min_item_events=5`, `time=` or `learning_rate`. A command prints
these as --min-item-events 5, --time-column and --set learning_rate. If only another command has
the flag, as in a hint to retrain, the message says so.
"""

import ast
import dataclasses
import logging
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import typer

RENAMED_FLAGS = {
    "user": ["--user-column"],
    "item": ["--item-column"],
    "time=": ["--time-column"],  # A bare `time` is the time of a request.
    "model": ["--model", "--models"],
    "metric": ["--validation-metric"],
    "checkpoint": ["--out"],
    "file": ["--file"],
    "host_count": ["--hosts"],
    "host_index": ["--host"],
}
"""The flags of the library parameters that the commands do not declare under the same name."""

_TOKEN = re.compile(
    r"""
    # The user's text is never translated: a repr, the file name that starts a message, or a list of names.
    (?<!\w) (?: '(?:[^'\\\n]|\\.)*' | "(?:[^"\\\n]|\\.)*" ) (?!\w)
    | ^[^:]*\.\w+:\s
    | (?: Choose\ from: | the\ columns\ are ) .*? \.(?:\s|$)
    | (?<![^\s(]) `(?P<name>[a-z]\w*) (?:=(?P<value>[^`]*))?` (?=[.,;:)?]*(?:\s|$))
    """,
    re.VERBOSE,
)


def translate_parameters(message: str, arguments: Sequence[str]) -> str:
    """Replaces the backticked parameters in `message` by the flags of the command line `arguments`."""
    foreign_flags: dict[str, dict[str, None]] = {}  # By the command that has them.

    def translate_token(match: re.Match[str]) -> str:
        token, name = match[0], match["name"]
        if name is None or any(token in argument for argument in arguments):
            return token
        value = _parse_literal(match["value"])
        if match["value"] is not None and f"{name}=" in RENAMED_FLAGS:
            name += "="
        # A literal for `members` lists model names, as the model option takes; --member takes a directory.
        is_model_option = _is_model_option(name) and (name, value) != ("members", ...)
        command, option = _find_option("assignments" if is_model_option else name, arguments)
        if option is None:
            return token
        if command not in arguments[:1]:
            foreign_flags.setdefault(command, {})[option.opts[0]] = None
        if is_model_option:
            return f"--set {name}" if value is ... else f"--set {name}={_format_value(value)}"
        return _format_flag(option.opts[0], value, *option.secondary_opts)

    message = _TOKEN.sub(translate_token, message)
    for command, flags in foreign_flags.items():
        message += f" (`jaxrec {command}` takes {' and '.join(flags)}; this command does not.)"
    return message


@contextmanager
def log_to_stderr(arguments: Sequence[str]) -> Iterator[None]:
    """Prints the package's log messages, translated, and restores the logger on exit."""

    class Formatter(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            message = super().format(record)
            is_from_cli = record.name.startswith("jaxrec.cli")
            return message if is_from_cli else translate_parameters(message, arguments)

    logger, handler = logging.getLogger("jaxrec"), logging.StreamHandler(sys.stderr)
    level, propagate = logger.level, logger.propagate
    handler.setFormatter(Formatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # absl installs a root handler, which would print each message again.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def _parse_literal(source: str | None) -> Any:
    """Returns the value of a Python literal, or `...` if `source` is empty or is another expression."""
    try:
        return ast.literal_eval(source or "...")
    except (ValueError, SyntaxError):
        return ...


def _find_option(name: str, arguments: Sequence[str]) -> tuple[str, Any]:
    """Returns the first command with an option for `name`, trying the running one and `train` first."""
    from jaxrec.cli import app

    commands = typer.main.get_command(app).commands  # type: ignore[attr-defined]
    for command in filter(commands.__contains__, (*arguments[:1], "train", *commands)):
        for option in commands[command].params:
            is_match = option.opts[0] in RENAMED_FLAGS[name] if name in RENAMED_FLAGS else option.name == name
            if is_match and option.param_type_name == "option":
                return command, option
    return "", None


def _format_flag(flag: str, value: Any, negated_flag: str | None = None) -> str:
    if value is False:
        return negated_flag or f"no {flag}"
    return flag if value is ... or value is True else f"{flag} {_format_value(value)}"


def _format_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_format_value, value))
    return shlex.quote(value) if isinstance(value, str) else str(value).lower()


def _is_model_option(name: str) -> bool:
    # Importing the models would load JAX, and a message can name an option only once they are imported.
    models = getattr(sys.modules.get("jaxrec.models"), "MODELS", {})
    return any(field.name == name for model in models.values() for field in dataclasses.fields(model))
