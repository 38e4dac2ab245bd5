"""`jaxrec inspect`."""

import jaxrec
from jaxrec.cli.options import DataPaths, JsonFlag, ReadFlags, get_explicit_flags
from jaxrec.cli.printing import print_json, print_table

_ORDER_LABELS = {"time": "by time", "file": "as in the file", "none": "none (--order file keeps the file's)"}


def inspect(paths: DataPaths, read_flags: ReadFlags, as_json: JsonFlag = False) -> None:
    """Show the statistics and the detected format of interaction data."""
    data = jaxrec.read(paths, **get_explicit_flags(read_flags))
    protocol = vars(jaxrec.split(data).protocol)
    stats = {**data.describe(), **data.source, "default_protocol": protocol}
    if as_json:
        print_json(stats)
        return
    lengths = stats["history_length"]
    stats |= {name: f"{stats[name]:,}" for name in ("users", "sessions", "items", "events") if name in stats}
    stats |= {
        "order": _ORDER_LABELS[data.order],
        "history_length": {name: f"{length:,.1f}".removesuffix(".0") for name, length in lengths.items()},
        "repeat_share": f"{data.repeat_fraction:.1%}",
        "tie_share": stats.get("tie_share") and f"{stats['tie_share']:.1%}",
        "separator": stats.get("separator") and repr(stats["separator"]),
    }
    print_table((name.replace("_", " "), _format_nested(value)) for name, value in stats.items() if value)


def _format_nested(value: object) -> object:
    """Joins a list or a nested dictionary into one line."""
    if isinstance(value, dict):
        entries = {key: f"({_format_nested(x)})" if isinstance(x, dict) else x for key, x in value.items()}
        value = [f"{key}: {entry}" for key, entry in entries.items()]
    return ", ".join(value) if isinstance(value, list) else value
