"""`jaxrec reproduce`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxrec.cli.commands.compare import print_comparison
from jaxrec.cli.options import JsonFlag
from jaxrec.cli.printing import format_cell, print_json
from jaxrec.errors import InputError


def reproduce(
    experiments: Annotated[list[Path], Argument(help="Experiment files, or directories of them.")],
    data: Annotated[Path, Option(help="Data directory, as created by jaxrec download --to.")],
    out: Annotated[Path, Option(help="Directory for reports, plots and models.")] = Path("runs/reproduction"),
    as_json: JsonFlag = False,
) -> None:
    """Reproduce the papers' experiments, skipping the runs that are complete in --out."""
    from jaxrec.experiments import reproduction

    results = {}
    for name, comparison in reproduction.reproduce(experiments, data, out):
        results[name] = comparison.to_json()
        if not as_json:
            print(f"\n{format_cell(name)}")
            print_comparison(comparison, "reproduce")
    if not results:
        raise InputError(f"No experiment has its data in {data}. Run: jaxrec download benchmarks --to {data}")
    if as_json:
        print_json(results)
