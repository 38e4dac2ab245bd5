"""`Config`: the model, options and schedule of a run, from a file and `NAME=VALUE` settings."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self, get_origin

import yaml

from jaxrec.errors import InputError
from jaxrec.experiments import gru4rec_config
from jaxrec.experiments.assignments import check_no_decimal_comma, normalize_flat_settings
from jaxrec.experiments.yaml_loader import parse_yaml, read_config_text
from jaxrec.models import MODELS, Model
from jaxrec.models.options import find_inapplicable_options, get_option_fields, merge_options
from jaxrec.models.protocols import Deepenable

CONFIG_FILE_NAME = "config.yaml"
_RUN_KEYS = ("model", "epochs", "patience", "seed")


@dataclass(frozen=True)
class Config:
    """The settings of one run. None leaves a setting to the model's default.

    Attributes:
        model: The model's registry name, in lower case.
        epochs: The number of epochs.
        patience: The number of validations without improvement after which training stops.
        seed: The seed of the split and of training.
        options: The model's options.
        inactive_options: Inherited options that have no effect given `options`. A later setting may restore them.
    """

    model: str | None = None
    epochs: int | None = None
    patience: int | None = None
    seed: int | None = None
    options: dict[str, Any] = field(default_factory=dict)
    inactive_options: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def load(cls, source: str | Path, model: str | None = None) -> Self:
        """Reads a config.

        Args:
            source: A YAML file of run settings and model options, or a directory with a `config.yaml`; or a
                parameter string or parameter file of the official GRU4Rec.
            model: The model to use if `source` names none.
        """
        # Unlike `Path`, `os.path` accepts a string that is too long for a file name.
        is_inline = isinstance(source, str) and gru4rec_config.is_parameter_string(source)
        if is_inline and not os.path.exists(source):  # noqa: PTH110
            text = str(source)
        else:
            text = read_config_text(Path(source, CONFIG_FILE_NAME) if Path(source).is_dir() else source)
        if layers := gru4rec_config.parse_parameters(text, source):
            defaults, settings = layers
            return cls(model).apply_settings(defaults, strict=False).apply_settings(settings, strict=False)
        return cls(model).apply_settings(normalize_flat_settings(parse_yaml(text, source), source))

    def apply_settings(self, settings: dict[str, Any], *, strict: bool = True) -> Self:
        """Returns a copy in which `settings` override the current values.

        Args:
            settings: Run settings and model options. Earlier options that they make inapplicable become inactive.
            strict: Whether inapplicable options in `settings` are kept, for the model to reject.
        """
        for name, value in settings.items():
            # The comma is checked first, because `_is_list_option` imports every model.
            if "," in str(value) and not _is_list_option(name.rpartition(".")[2]):
                check_no_decimal_comma(name, value)
        inherited = self.inactive_options | self.options
        model = _parse_run_setting("model", settings["model"]) if "model" in settings else self.model
        settings = gru4rec_config.translate_settings(model and model.lower(), settings, inherited)
        run_settings = {key: _parse_run_setting(key, x) for key, x in settings.items() if key in _RUN_KEYS}
        options = inherited | {name: x for name, x in settings.items() if name not in _RUN_KEYS}
        # An inapplicable option that an earlier update kept must still be rejected.
        rejected = _find_inapplicable(model, self.options) & self.options.keys()
        inactive = _find_inapplicable(model, options) - rejected
        if strict:
            inactive -= settings.keys()
        return replace(
            self,
            **run_settings,
            options={name: x for name, x in options.items() if name not in inactive},
            inactive_options={name: x for name, x in options.items() if name in inactive},
        )

    def apply_shared_settings(self, settings: dict[str, Any]) -> Self:
        """Applies those of `settings`, which are shared by several models, that apply to this model."""
        names = {*_RUN_KEYS, *get_option_fields(MODELS.get(self.model or "", Model))}
        return self.apply_settings({name: x for name, x in settings.items() if name in names}, strict=False)

    def inherit_for_warm_start(self, start: Model) -> Self:
        """Returns this config with the options of the fitted model `start` as defaults."""
        if self.model not in (None, start.name):
            raise InputError(f"`start` is a {start.name}, not a {self.model}. Omit `model`.")
        return self._inherit_options(start, start.options, self.options)

    def inherit_for_deepening(self, shallow: Model) -> Self:
        """Returns this config with the options of `shallow` as defaults, and by default twice its blocks."""
        name, options = shallow.name, shallow.options
        if not isinstance(shallow, Deepenable):
            raise InputError(f"`grow` needs a model whose stack can be deepened; got {name!r}.")
        if self.model not in (None, name):
            raise InputError(f"`grow` takes a trained {name} and deepens it; got `model={self.model!r}`.")
        block_count = options["blocks"]
        explicit = {
            key: x for key, x in self.options.items() if key != "blocks" or str(x) != str(block_count)
        }
        return self._inherit_options(shallow, options | {"blocks": 2 * block_count}, explicit)

    def to_dict(self) -> dict[str, Any]:
        """Returns the settings that identify a run. Saved comparisons and tuning studies store them."""
        return {name: getattr(self, name) for name in (*_RUN_KEYS, "options")}

    def to_yaml(self) -> str:
        """Returns the YAML text that `load` reads."""
        run_settings = {name: value for name in _RUN_KEYS if (value := getattr(self, name)) is not None}
        return yaml.safe_dump(run_settings | self.options, sort_keys=False)

    def _inherit_options(self, model: Model, inherited: dict[str, Any], explicit: dict[str, Any]) -> Self:
        options = merge_options(type(model), inherited | self.inactive_options, explicit)
        return replace(self, model=model.name, options=options, inactive_options={})


def infer_split_arguments(configs: Collection[Config]) -> dict[str, Any]:
    """Returns the arguments of `split` that the `configs` of one shared split imply."""
    # A tuned config's seed is that of its split. Another split would test on events that it was tuned on.
    seeds = {config.seed for config in configs if config.seed is not None}
    if len(seeds) > 1:
        raise InputError(
            f"The configs have different seeds, {sorted(seeds)}, but share one split. Pass `seed=`."
        )
    predicts_ratings = any(str(config.options.get("feedback")).lower() == "ratings" for config in configs)
    return {"seed": seeds.pop() if seeds else 0, "predict": "rating" if predicts_ratings else None}


def _find_inapplicable(model: str | None, options: Mapping[str, Any]) -> set[str]:
    options = gru4rec_config.add_derived_options(model, options)
    return set(find_inapplicable_options(MODELS[model], options)) if model in MODELS else set()


def _parse_run_setting(name: str, value: Any) -> Any:
    if value is None:
        raise InputError(f"{name} has no value. Set one, or omit it.")
    if name == "model":
        return str(value).lower()
    if not str(value).isdecimal():
        raise InputError(f"{name} must be a non-negative integer; got {value!r}.")
    return int(value)


def _is_list_option(name: str) -> bool:
    options = (option for model_class in MODELS.values() for option in fields(model_class))
    return any(option.name == name and get_origin(option.type) is tuple for option in options)
