"""`jaxrec models`."""

import dataclasses
from typing import Annotated, Any

from typer import Argument, Option

from jaxrec.cli.options import JsonFlag
from jaxrec.cli.printing import print_json, print_table


def models(
    name: Annotated[str | None, Argument(help="Model whose options to show.")] = None,
    markdown: Annotated[bool, Option("--markdown", help="Print the options as a Markdown page.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """List the models, or the options of one model."""
    from jaxrec.models import MODELS, create_model

    model_classes = MODELS.values() if name is None else [type(create_model(name))]
    entries = list(map(_describe_model, model_classes))
    if as_json:
        print_json(entries)
    elif markdown:
        _print_markdown(entries)
    elif name is None:
        print_table((entry["name"], entry["summary"]) for entry in entries)
    else:
        print(entries[0]["summary"])
        print_table(map(_format_option, entries[0]["options"]))


def _print_markdown(entries: list[dict[str, Any]]) -> None:
    print("# Options\n")
    print("This page is the output of `jaxrec models --markdown`. `auto` is derived from the data.")
    for entry in entries:
        print(f"\n## {entry['name']}\n\n{entry['summary']}\n")
        print("| option | default | meaning |\n|---|---|---|" if entry["options"] else "It has no options.")
        for option in entry["options"]:
            print("| `{}` | {} | {} |".format(*_format_option(option)))


def _format_option(option: dict[str, Any]) -> tuple[str, str, str]:
    default = "auto" if option["default"] is None else str(option["default"]).lower()
    return option["name"], default, option["meaning"]


def _describe_model(model_class: Any) -> dict[str, Any]:
    from jaxrec.models.options import get_conditions
    from jaxrec.models.protocols import RatingPredictor

    options = []
    for field in dataclasses.fields(model_class):
        description = field.metadata["description"]
        if conditions := get_conditions(field):
            description += f" Applies only when {' and '.join(map(str, conditions))}."
        options.append({"name": field.name, "default": field.default, "meaning": description})
    return {
        "name": model_class.name,
        "summary": model_class.__doc__.splitlines()[0],
        "needs_order": model_class.needs_order,
        "needs": model_class.required_relation,
        "predicts_ratings": issubclass(model_class, RatingPredictor),
        "options": options,
    }
