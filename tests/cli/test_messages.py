"""Library messages name Python parameters, and the command line prints them as flags."""

import ast
import dataclasses
import inspect
import logging
import re
from pathlib import Path

import pytest

import jaxrec
from jaxrec.cli.messages import translate_parameters

PACKAGE = Path(jaxrec.__file__).parent
COMMAND_LINE_STRINGS = {
    "a URL that `jaxrec download --json` lists",  # A complete shell command.
    "--split {split} --predict {predict} --seen {seen}",  # A comment in the config file that tuning writes.
}
MODEL_OPTIONS = {field.name for model in jaxrec.MODELS.values() for field in dataclasses.fields(model)}


@pytest.mark.parametrize(
    ("command", "message", "expected"),
    [
        ("train", "Pass `min_item_events=5`.", "Pass --min-item-events 5."),
        ("train", "Pass `time=` or `order='file'`.", "Pass --time-column or --order file."),
        (
            "train",
            "The user's `start`, the model's `metric`",
            "The user's --from, the model's --validation-metric",
        ),
        ("train", "`resume=True` (`shard_tables=False`)", "--resume (--no-shard-tables)"),
        ("train", "Lower `learning_rate`.", "Lower --set learning_rate."),
        ("train", "`tied=False`, `dilations=(1, 2)`", "--set tied=false, --set dilations=1,2"),
        ("train", "`time_format='%d %m'`", "--time-format '%d %m'"),
        ("train", "`members`, `members='mf/ease'`", "--member, --set members=mf/ease"),
        ("train", "`user=`", "--user-column"),
        ("recommend", "`history`, `k=3`", "--history, -k 3"),
        ("download", "`directory=`, `file=`", "--to, --file"),
        ("compare", "Pass `model='fbgd'`.", "Pass --models fbgd."),
        ("predict", "`user=`", "--user-column"),
        ("train", "See `jaxrec.read` and `like=`.", "See `jaxrec.read` and `like=`."),
    ],
)
def test_parameters_are_translated_to_flags(command, message, expected):
    assert translate_parameters(message, [command]) == expected


@pytest.mark.parametrize(
    ("command", "parameter", "expected_flag", "expected_value"),
    [
        ("predict", "predict='rating'", "--predict", " rating"),
        ("recommend", "user=", "--user-column", ""),  # Not --user, which is a user id.
        ("generate", "length", "--set", " length"),  # The model option, not --length.
    ],
)
def test_flag_of_another_command_is_attributed(command, parameter, expected_flag, expected_value):
    note = f"(`jaxrec train` takes {expected_flag}; this command does not.)"
    actual = translate_parameters(f"Use `{parameter}`.", [command])
    assert actual == f"Use {expected_flag}{expected_value}. {note}"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "Pass it as --user-column; the columns are a `seed` b, `time`, `dim`. For one history"),
        ("--item-column other", "for --item-column. Choose from: a `seed` b, `time`, `dim`."),
    ],
)
def test_file_and_column_names_with_backticks_are_not_translated(run_cli, flags, expected):
    Path("logs").mkdir()
    Path("logs/my `seed` data.csv").write_text("a `seed` b,`time`,`dim`\nu,a,x\nu,b,y\n")
    error = run_cli(f"inspect logs {flags}", status=2)
    assert error.startswith("Error: logs/my `seed` data.csv: ")
    assert expected in error


@pytest.mark.parametrize("text", [repr("a `seed` b"), repr("it's `dim=3` "), "data/`seed`.csv", "`seed`.csv"])
def test_user_text_is_not_translated(text):
    actual = translate_parameters(f"The user's {text} needs `seed=1`.", ["train"])
    assert actual == f"The user's {text} needs --seed 1."


def test_path_argument_with_backticks_is_not_translated(run_cli):
    assert "my `seed` data.csv" in run_cli("inspect", "my `seed` data.csv", status=2)


def test_log_messages_are_translated_and_logger_is_restored(run_cli, monkeypatch):
    logger = logging.getLogger("jaxrec")
    expected = logger.handlers.copy(), logger.level, logger.propagate

    def warn_and_raise(*_, **__):
        logging.getLogger("jaxrec.data").warning("Pass `format=%r`.", "table")
        raise jaxrec.InputError("Pass `item=`.")

    monkeypatch.setattr("jaxrec.read", warn_and_raise)
    assert run_cli("inspect log.csv", status=2) == "Pass --format table.\nError: Pass --item-column.\n"
    assert (logger.handlers, logger.level, logger.propagate) == expected


def find_in_library_strings(pattern):
    """Returns (location, match) for each match in a string literal outside `cli`, except in docstrings."""
    matches = []
    for path in sorted(set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("cli/**/*.py"))):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                location = f"{path.relative_to(PACKAGE)}:{node.lineno}"
                matches += [(location, match) for match in re.findall(pattern, node.value)]
    return matches


def list_public_parameters():
    """Returns the parameter names of the public functions, classes and methods."""
    public = [getattr(jaxrec, name) for name in jaxrec.__all__]
    classes = filter(inspect.isclass, public)
    members = [member for cls in classes for name, member in inspect.getmembers(cls) if name[0] != "_"]
    functions = [x for x in public + members if inspect.isfunction(x) or inspect.ismethod(x)]
    functions += [jaxrec.Recommender, jaxrec.Devices]
    return {name for function in functions for name in inspect.signature(function).parameters}


def test_library_messages_contain_no_flags():
    matches = find_in_library_strings(r"(?s)^.*(?:(?<![^\s`(])--[a-z]|\s--$).*")
    assert [(location, text) for location, text in matches if text not in COMMAND_LINE_STRINGS] == []


def test_library_messages_name_existing_parameters():
    known = list_public_parameters() | MODEL_OPTIONS
    assert [
        (location, name)
        for location, name in find_in_library_strings(r"`(\w+)=")
        if name not in known and not translate_parameters(f"`{name}=`", ["tune"]).startswith("--")
    ] == []
