"""`jaxrec generate`."""

from typing import Annotated

from typer import Option

import jaxrec
from jaxrec.cli import requests
from jaxrec.cli.options import JsonFlag, ModelDirectory
from jaxrec.errors import InputError


def generate(
    directory: ModelDirectory,
    history: requests.History = None,
    user: requests.User = None,
    time: requests.Time = None,
    history_times: requests.HistoryTimes = None,
    time_format: requests.TimeFormat = None,
    context: requests.Context = None,
    length: Annotated[int, Option("--length", "-n", help="Number of items to generate.")] = 10,
    temperature: Annotated[
        float | None, Option(help="Softmax temperature. Default: 0 (greedy), or 1 with --top-k.")
    ] = None,
    top_k: Annotated[int | None, Option(help="Sample only from this many top-scoring items.")] = None,
    repeats: Annotated[
        bool | None, Option(help="Allow repeated items. Default: allowed if trained with --seen keep.")
    ] = None,
    allow: requests.Allow = None,
    deny: requests.Deny = None,
    seed: Annotated[int, Option(help="Random seed for sampling.")] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Extend a history one item at a time, for example into a playlist."""
    if history is None and user is None:
        raise InputError("Pass --history or --user.")
    request_time, event_times = requests.parse_times(time, history_times, time_format)
    recommender = jaxrec.load(directory)
    result = recommender.generate(
        requests.parse_ids(history),
        user=user,
        time=request_time,
        history_times=event_times,
        context=requests.parse_field_values(context),
        length=length,
        temperature=temperature,
        top_k=top_k,
        repeats=repeats,
        seed=seed,
        **requests.parse_filters(recommender, allow=allow, deny=deny),
    )
    ((_, result),) = requests.log_unknown_inputs([(None, result)], recommender)
    requests.print_result(result, "step", as_json)
