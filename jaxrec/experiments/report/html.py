"""A comparison as one self-contained HTML page without scripts."""

import json
from collections.abc import Iterable
from html import escape

from jaxrec.experiments.report import plots
from jaxrec.experiments.report.results import Comparison

FILE_NAME = "report.html"
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>jaxrec comparison</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2530; background: #fff }
body { max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1.15rem; margin-top: 2.2rem }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; width: 100% }
th, td { padding: .25rem .6rem; text-align: right; white-space: nowrap; border-bottom: 1px solid #e3e7eb }
th:first-child, td:first-child { text-align: left; font-weight: 600 }
tr.tied { background: #e9f2fa }
small { display: block; color: #59636e }
svg { width: 100%; min-width: 40rem; height: auto }
code { font-size: 12px; overflow-wrap: anywhere }
</style>
"""


def render_report(comparison: Comparison) -> str:
    """Returns the HTML report of `comparison`."""
    sizes = "{users:,} users, {items:,} items and {events:,} events".format(**comparison.data)
    summary = f"{sizes}. {_describe_best(comparison)}"
    fragments = [_HEAD, _render_tag("h1", "Model comparison"), _render_tag("p", summary)]
    if comparison.ranked:
        header, *rows = comparison.format_table()
        fragments += ['<div class="wide"><table>', _render_row("th", header)]
        fragments += [_render_row("td", row, comparison.p_values.get(row[0], 1) >= 0.05) for row in rows]
        notes = ["Shaded rows do not differ significantly from the best.", *comparison.format_notes()]
        fragments += ["</table></div><p>", *(_render_tag("small", note) for note in notes), "</p>"]
    if comparison.failed:
        fragments.append(_render_tag("h2", "Failed"))
        fragments += [_render_tag("p", f"{x.label}: {x.error}") for x in comparison.failed]
    if comparison.ranked:
        figures = {
            "Accuracy against time": plots.plot_accuracy_against_time(comparison),
            "Learning curves": plots.plot_learning_curves(comparison),
        }
        for title, svg in figures.items():
            if svg:
                fragments += [_render_tag("h2", title), f'<div class="wide">{svg}</div>']
        fragments.append(_render_tag("h2", "Options and saved models"))
        for result in comparison.ranked:
            body = _render_tag("code", json.dumps(result.options))
            body += _render_tag("small", result.model_directory)
            fragments.append(f"<details>{_render_tag('summary', result.label)}{body}</details>")
    return "\n".join([*fragments, "</html>\n"])


def _describe_best(comparison: Comparison) -> str:
    if not comparison.ranked:
        return "Every model failed."
    best, metric = comparison.ranked[0], comparison.metric
    return f"The best on validation is {best.label}. Its test {metric} is {best.test[metric]:.4f}."


def _render_row(cell_tag: str, cells: Iterable[str], is_tied: bool = False) -> str:
    content = "".join(_render_tag(cell_tag, cell) for cell in cells)
    return f'<tr class="tied">{content}</tr>' if is_tied else f"<tr>{content}</tr>"


def _render_tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"
