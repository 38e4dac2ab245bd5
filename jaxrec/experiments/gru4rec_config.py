"""Translation of the official GRU4Rec's parameter strings and files to jaxrec's options. No file is executed."""

import ast
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxrec.errors import InputError, build_unique_dict
from jaxrec.experiments.assignments import normalize_flat_settings, normalize_names, parse_settings

_MODEL_NAME = "gru4rec"
# The official defaults that differ from jaxrec's.
_PYTORCH_DEFAULTS = {"model": _MODEL_NAME, "epochs": 10, "logq": 0}
_THEANO_DEFAULTS = _PYTORCH_DEFAULTS | {
    "loss": "bpr-max",
    "activation": "linear",
    "embedding": "none",
    "batch_size": 32,
    "learning_rate": 0.1,
    "popularity_exponent": 0.75,
}
_THEANO_LOSSES = ("xe_logit", "bpr", "top1", "top1-max")

_OPTION_NAMES = {
    "n_epochs": "epochs",
    "dropout_p_embed": "input_dropout",
    "dropout_p_hidden": "dropout",
    "n_sample": "negatives",
    "sample_alpha": "popularity_exponent",
    "elu_param": "elu",
}
_OFFICIAL_NAMES = {*_OPTION_NAMES, "loss", "layers", "embedding", "logq", "bpreg", "momentum"}
_OFFICIAL_NAMES |= {"constrained_embedding", "final_act"}
# Settings of the Theano version that are supported only at their default values.
_FIXED_SETTINGS = {
    "adapt": ("adagrad",),
    "adapt_params": ("[]",),
    "hidden_act": ("tanh",),
    "time_sort": ("true", "1"),
    **dict.fromkeys(("train_random_order", "init_as_normal"), ("false", "0")),
    **dict.fromkeys(("lmbd", "smoothing", "grad_cap", "sigma"), ("0", "0.0")),
}


def parse_parameters(text: str, source: str | Path) -> list[dict[str, Any]]:
    """Returns the defaults and the settings of an official parameter string or file; [] if `text` is neither."""
    if is_parameter_string(uncommented := re.sub(r"(?m)^#.*", "", text)):
        settings = parse_settings([uncommented])
    elif _is_parameter_file(text):
        entries = normalize_names(_parse_parameter_file(text, source), source)
        settings = normalize_flat_settings(entries, source)
    else:
        return []
    return [_get_defaults(settings), settings]


def is_parameter_string(text: str) -> bool:
    """Returns whether `text` has the form `loss=bpr-max,layers=100/100`.

    Lines of `name = value` without commas are not accepted, since they may be meant for any model.
    """
    if not re.match(r"\s*[\w-]+\s*=", text) or _is_parameter_file(text):
        return False
    names = {name.lower().replace("-", "_") for name in re.findall(r"(?<![\w-])([\w-]+)\s*=", text)}
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return all(line.endswith(",") for line in lines[:-1]) and not names.isdisjoint(_OFFICIAL_NAMES)


def _get_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the Theano version's defaults if only that version accepts `settings`, else PyTorch's."""
    has_theano_loss = str(settings.get("loss")) in _THEANO_LOSSES
    is_theano = has_theano_loss or settings.keys() & {"final_act", *_FIXED_SETTINGS}
    return _THEANO_DEFAULTS if is_theano and "elu_param" not in settings else _PYTORCH_DEFAULTS


def add_derived_options(model: str | None, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns `options` with GRU4Rec's unset `activation` resolved as far as it decides whether `elu` applies."""
    if model != _MODEL_NAME or options.get("activation") not in (None, "auto"):
        return options
    return {**options, "activation": "elu" if str(options.get("loss")).lower() == "bpr-max" else "linear"}


def _is_parameter_file(text: str) -> bool:
    return bool(re.search(r"^[ \t]*gru4rec_params\s*=", text, re.MULTILINE))


def _parse_parameter_file(text: str, path: str | Path) -> list[tuple[Any, Any]]:
    """Returns the entries of `gru4rec_params`: a dict, or a call such as `OrderedDict([...])`, of literals."""
    try:
        statements = ast.parse(text).body
        (value,) = (node.value for node in statements if isinstance(node, ast.Assign))
        others = (x for x in statements if not isinstance(x, ast.Import | ast.ImportFrom | ast.Assign))
        if not all(isinstance(getattr(node, "value", None), ast.Constant) for node in others):
            raise ValueError
        if not isinstance(value, ast.Call):
            return _parse_entries(value)
        keywords = [(keyword.arg, ast.literal_eval(keyword.value)) for keyword in value.keywords]
        return [entry for argument in value.args for entry in _parse_entries(argument)] + keywords
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        line_hint = f" See line {error.lineno}." if isinstance(error, SyntaxError) and error.lineno else ""
        raise InputError(
            f"{path} is read, never run, so it may hold only imports and "
            f"gru4rec_params = OrderedDict([...]), with literal numbers, strings and lists.{line_hint}"
        ) from None


def _parse_entries(node: ast.expr) -> list[tuple[Any, Any]]:
    """Returns (name, value) pairs, including the repeats that evaluating a dict would hide."""
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return [(ast.literal_eval(key or ""), ast.literal_eval(value)) for key, value in pairs]
    return [(name, value) for name, value in ast.literal_eval(node)]


def translate_settings(
    model: str | None, settings: dict[str, Any], inherited: Mapping[str, Any]
) -> dict[str, Any]:
    """Converts official names in GRU4Rec's `settings` to overrides of `inherited`. Other models keep theirs."""
    if model != _MODEL_NAME:
        return settings
    renamed = ((_OPTION_NAMES.get(name, name), value) for name, value in settings.items())
    options = build_unique_dict(renamed, "GRU4Rec's settings, under their official and jaxrec names")
    for name in _FIXED_SETTINGS.keys() & options.keys():
        if str(value := options.pop(name)).lower() not in _FIXED_SETTINGS[name]:
            raise InputError(
                f"jaxrec's GRU4Rec supports only {name}={_FIXED_SETTINGS[name][0]}; got {value!r}."
            )
    if str(options.get("loss")) == "xe_logit":
        options["loss"] = "cross-entropy"
    if "final_act" in options:
        activation, _, elu_alpha = str(options.pop("final_act")).partition("-")
        options["activation"] = "linear" if activation.startswith("softmax") else activation
        if elu_alpha:
            options["elu"] = elu_alpha
    # Widths are set by `layers`, or by `dim` and `blocks`. The later form replaces the earlier.
    if "layers" in options:
        options = {"dim": None, "blocks": None} | options
    elif inherited.get("layers") and options.keys() & {"dim", "blocks"}:
        layers = re.findall(r"\d+", str(inherited["layers"])) or [None]
        options = {"dim": layers[-1], "blocks": len(layers), "layers": None} | options
    return _translate_embedding(options, inherited)


def _translate_embedding(options: dict[str, Any], inherited: Mapping[str, Any]) -> dict[str, Any]:
    """Officially, `embedding` is a width that `constrained_embedding` (on by default in PyTorch) overrides."""
    width, constrained = str(options.get("embedding")), options.pop("constrained_embedding", None)
    is_width = width.isdecimal() or width == "layersize"
    if width.isdecimal() and int(width):
        options["embedding_dim"] = width
    if constrained is None and not is_width:
        return options
    if str(constrained).lower() not in ("none", "true", "false", "1", "0"):
        raise InputError(f"constrained_embedding must be True or False; got {constrained!r}.")
    if constrained is None:
        is_shared = inherited.get("embedding", "shared") == "shared"
    else:
        is_shared = str(constrained).lower() in ("true", "1")
    if is_shared:
        return options | {"embedding": "shared"}
    has_inherited_width = inherited.get("embedding_dim") is not None
    is_separate = width != "0" if is_width else width == "separate" or has_inherited_width
    return options | {"embedding": "separate" if is_separate else "none"}
