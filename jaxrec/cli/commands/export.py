"""`jaxrec export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import jaxrec
from jaxrec.cli.options import JsonFlag, ModelDirectory
from jaxrec.cli.printing import print_json


def export(
    directory: ModelDirectory,
    out: Annotated[Path | None, Option(help="Output directory. Default: DIR-export.")] = None,
    length: Annotated[
        int | None, Option(help="History length of the encoder. Default: the model's window, or 200.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Export item and user vectors and the query encoder for a nearest-neighbour index."""
    out = out or Path(f"{directory.resolve()}-export")
    manifest = jaxrec.export(jaxrec.load(directory), out, length=length)
    if as_json:
        print_json(manifest | {"out": str(out)})
    else:
        vectors = "{items:,} items and {users:,} users of width {width}".format(**manifest)
        print(f"Wrote {vectors}{' and the encoder' if manifest['encoder_length'] else ''} to {out}.")
        for name, parts in manifest["omitted"].items():
            print(f"{name} omits: {', '.join(parts)}.")
