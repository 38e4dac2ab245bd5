"""Hyperparameter search with Optuna. It never receives the test set."""

import itertools
import json
import logging
import math
import time
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import optuna
from optuna.distributions import FloatDistribution
from optuna.samplers import TPESampler
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import TrialState

from jaxrec import filesystem, models
from jaxrec.data.holdout import Holdout
from jaxrec.data.interactions import Interactions
from jaxrec.engine.callbacks import Callback, Epoch
from jaxrec.engine.fit import fit
from jaxrec.errors import InputError
from jaxrec.evaluation import resolve_validation_metric
from jaxrec.experiments.config import CONFIG_FILE_NAME, Config
from jaxrec.experiments.search_space import SearchSpace, build_default_space, parse_space
from jaxrec.models.options import find_inapplicable_options, merge_options
from jaxrec.models.selection import get_default_model_name
from jaxrec.training.hyperparameters import strip_hyperparameters

STUDY_FILE = "study.log"
RANDOM_TRIAL_COUNT = 8
MIN_TRIALS_BEFORE_PRUNING = 4
MIN_VALIDATIONS_BEFORE_PRUNING = 3
MAX_COMPILED_MODELS = 12  # Compiled code takes memory maps, of which a process has a limited number.

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TuningResult:
    """The result of `tune`.

    Attributes:
        config: The best config.
        metric: The name of the validation metric.
        default: The validation score with the default options.
        best: The validation score of `config`.
        trials: The number of trials in each state, including those of earlier runs of the study.
    """

    config: Config
    metric: str
    default: float
    best: float
    trials: dict[str, int]


def tune(
    config: Config,
    train: Interactions,
    validation: Holdout | None,
    output_directory: Path,
    *,
    search: dict[str, str] | None = None,
    metric: str | None = None,
    minutes: float = 10,
    trials: int | None = None,
) -> TuningResult:
    """Searches a model's options, and writes the best config after every trial.

    Args:
        config: The model. Options that it sets are not searched by default.
        train: The training set.
        validation: The holdout that scores the trials.
        output_directory: The directory for the study and the config. An existing study is resumed.
        search: Additional ranges or choices by option name; see `search_space.parse_space`.
        metric: The validation metric, as in `fit`.
        minutes: The time limit. A trial that exceeds it is pruned, except that of the default options.
        trials: The maximum number of trials in the study.

    Returns:
        The best config and its score.
    """
    if validation is None:
        raise InputError("Tuning needs a validation set. Choose a split that holds events out.")
    deadline, seed = time.monotonic() + 60 * minutes, config.seed or 0
    search = search or {}
    model_name = config.model or get_default_model_name(train, config.to_dict() | config.options | search)
    config = replace(config, model=model_name, seed=seed)
    model = models.create_model(model_name, config.options).resolve(train, validation.protocol.seen)
    metric, parsed_metric = resolve_validation_metric(metric, model, validation)
    if model.predicts_ratings and model.has_feedback_option:  # The written config must select the same task.
        config = replace(config, options=config.options | {"feedback": "ratings"})
    space = _build_space(model, config, search)
    identity = _compute_study_identity(config, train, validation, metric, space)
    study = _open_study(output_directory, identity, parsed_metric.sign, seed)
    runner = _TrialRunner(study, config, model, train, validation, metric, space, list(search), deadline)

    if "default" not in study.user_attrs:
        runner.run_default_trial()
    while time.monotonic() < deadline and len(study.get_trials(deepcopy=False)) < (trials or math.inf):
        runner.write_best_config(output_directory)
        runner.run_trial(study.ask(space))
    return TuningResult(
        config=runner.write_best_config(output_directory),
        metric=metric,
        default=study.user_attrs["default"]["score"],
        best=runner.get_best_outcome()["score"],
        trials=dict(Counter(trial.state.name.lower() for trial in study.trials)),
    )


@dataclass(frozen=True, eq=False)
class _TrialRunner:
    study: optuna.Study
    config: Config
    default_model: models.Model
    train: Interactions
    validation: Holdout
    metric: str
    space: SearchSpace
    requested_names: list[str]
    deadline: float
    compiled_models: set[models.Model] = field(default_factory=set)

    def run_default_trial(self) -> None:
        """Fits the default options, and adds them to the study as a trial if they are within its space."""
        record = self._fit_model({}, lambda epoch: False)
        self.study.set_user_attr("default", _summarize_outcome({}, record))
        logger.info("Defaults: %s %.4f", self.metric, record["best_score"])
        scores = {entry["epoch"]: entry["validation"] for entry in record["curve"] if "validation" in entry}
        with suppress(ValueError, TypeError):
            trial = optuna.trial.create_trial(
                params={name: getattr(self.default_model, name) for name in self.space},
                distributions=self.space,
                value=record["best_score"],
                intermediate_values=scores,
            )
            self.study.add_trial(trial)

    def run_trial(self, trial: optuna.Trial) -> None:
        """Fits the options of `trial`, and reports the result to the study."""
        options, validation_counter = self._get_trial_options(trial), itertools.count(1)

        def should_prune(epoch: Epoch) -> bool:
            can_prune = False
            if epoch.validation is not None:
                trial.report(epoch.validation, epoch.epoch)
                can_prune = next(validation_counter) >= MIN_VALIDATIONS_BEFORE_PRUNING
            return time.monotonic() > self.deadline or (can_prune and trial.should_prune())

        description = " ".join(f"{name}={value}" for name, value in options.items())
        try:
            record = self._fit_model(options, should_prune)
        except InputError as error:
            self.study.tell(trial, state=TrialState.FAIL)
            logger.info("Trial %d failed with %s: %s", trial.number, description, error)
            return
        trial.set_user_attr("outcome", _summarize_outcome(options, record))
        if record["cut_short"]:
            self.study.tell(trial, state=TrialState.PRUNED)
            status = "pruned"
        else:
            self.study.tell(trial, record["best_score"])
            status = "best" if self.get_best_outcome()["options"] == options else ""
        logger.info("Trial %3d: %.4f %-6s %s", trial.number, record["best_score"], status, description)

    def get_best_outcome(self) -> dict[str, Any]:
        """Returns the options, score and epoch of the best run so far."""
        attributes = (trial.user_attrs for trial in self.study.get_trials(deepcopy=False))
        outcomes = [self.study.user_attrs["default"], *(x["outcome"] for x in attributes if "outcome" in x)]
        select = max if self.study.direction.name == "MAXIMIZE" else min
        return select(outcomes, key=lambda outcome: outcome["score"])

    def write_best_config(self, output_directory: Path) -> Config:
        """Writes the best config with the split's seed, so that `train` tests on events unseen in tuning."""
        best = self.get_best_outcome()
        options = merge_options(type(self.default_model), self.config.options, best["options"])
        config = replace(self.config, epochs=best["epoch"], options=options)
        flags = "--split {split} --predict {predict} --seen {seen}".format_map(vars(self.validation.protocol))
        header = f"# Validation {self.metric} {best['score']:.4f}, under {flags}.\n"
        filesystem.write_text(output_directory / CONFIG_FILE_NAME, header + config.to_yaml())
        return config

    def _get_trial_options(self, trial: optuna.Trial) -> dict[str, Any]:
        """Returns the sampled options that have an effect together. Floats keep three significant digits."""
        default = self.default_model
        inapplicable = find_inapplicable_options(type(default), default.options | trial.params)
        options = {
            name: float(f"{value:.3g}") if isinstance(self.space[name], FloatDistribution) else value
            for name, value in trial.params.items()
            if name not in inapplicable
        }
        choices = {name: x for name in self.requested_names if isinstance(x := options.get(name), str | bool)}
        if choices:  # They change the other defaults, and so which options have a default range.
            with suppress(InputError):  # `fit` raises it again, which fails the trial.
                model = self._create_model(choices).resolve(self.train, self.validation.protocol.seen)
                names = {*build_default_space(model), *self.requested_names}
                return {name: value for name, value in options.items() if name in names}
        return options

    def _create_model(self, options: dict[str, Any]) -> models.Model:
        model_class = type(self.default_model)
        return model_class.from_options(merge_options(model_class, self.config.options, options))

    def _fit_model(self, options: dict[str, Any], callback: Callback) -> dict[str, Any]:
        model = self._create_model(options)
        self.compiled_models.add(strip_hyperparameters(model))
        if len(self.compiled_models) > MAX_COMPILED_MODELS:
            jax.clear_caches()
            self.compiled_models.clear()
        return fit(
            model,
            self.train,
            validation=self.validation,
            epochs=self.config.epochs,
            patience=self.config.patience,
            metric=self.metric,
            seed=self.config.seed or 0,
            callbacks=[callback],
            progress=False,
        ).record


def _summarize_outcome(options: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    return {"options": options, "score": record["best_score"], "epoch": record["best_epoch"]}


def _build_space(model: models.Model, config: Config, search: dict[str, str]) -> SearchSpace:
    space = {name: x for name, x in build_default_space(model).items() if name not in config.options}
    space |= parse_space(model, search)
    if not space:
        raise InputError(
            f"{model.name} has nothing to tune. Tune another model, or name an option in `search`."
        )
    for name, condition in find_inapplicable_options(type(model), model.options).items():
        if name in space and not any(term.name in space for term in condition.terms):
            raise InputError(
                f"Cannot search {name!r}, which applies only when {condition}. Set or search that too."
            )
    return space


def _compute_study_identity(
    config: Config, train: Interactions, validation: Holdout, metric: str, space: SearchSpace
) -> dict[str, Any]:
    """Returns the values that must be equal to resume a study. The keys are saved with it."""
    identity = {
        "data or split": [train.fingerprint, validation.fingerprint, asdict(validation.protocol)],
        "model or settings": config.to_dict(),
        "metric": metric,
        "search space": {name: str(distribution) for name, distribution in space.items()},
    }
    return json.loads(json.dumps(identity, default=str))


def _open_study(directory: Path, identity: dict[str, Any], metric_sign: int, seed: int) -> optuna.Study:
    """Creates the study in `directory`, or resumes the one that is there if it has the same `identity`."""
    filesystem.mark_output_directory(directory, "tune", (STUDY_FILE, CONFIG_FILE_NAME))
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    journal_path = str(directory / STUDY_FILE)
    lock = JournalFileOpenLock(journal_path)  # The default is a symlink, which needs a privilege on Windows.
    study = optuna.create_study(
        storage=JournalStorage(JournalFileBackend(journal_path, lock)),
        pruner=optuna.pruners.MedianPruner(MIN_TRIALS_BEFORE_PRUNING),
        study_name="jaxrec",
        direction="maximize" if metric_sign > 0 else "minimize",
        load_if_exists=True,
    )
    for name, value in study.user_attrs.get("identity", identity).items():
        if identity[name] != value:
            raise InputError(
                f"The study in {directory} differs in its {name}. "
                "Repeat the original arguments, or choose another directory."
            )
    study.set_user_attr("identity", identity)
    for trial in study.get_trials(states=[TrialState.RUNNING]):  # An earlier run was interrupted.
        study.tell(trial.number, state=TrialState.FAIL)
    # With the same seed, a resumed study would repeat its first trials.
    study.sampler = TPESampler(n_startup_trials=RANDOM_TRIAL_COUNT, seed=seed + len(study.trials))
    return study
