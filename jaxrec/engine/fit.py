"""`fit`: validates its arguments, builds the model's learner and runs the training loop."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax

from jaxrec.data.holdout import Holdout
from jaxrec.data.interactions import Interactions
from jaxrec.data.provenance import EventSubset, add_earlier_training
from jaxrec.distributed import multihost
from jaxrec.distributed.devices import Devices
from jaxrec.distributed.out_of_memory import translate_out_of_memory_errors
from jaxrec.engine import ensembling, warm_start
from jaxrec.engine.callbacks import Callback
from jaxrec.engine.checkpointing import open_checkpointer
from jaxrec.engine.loop import TrainingLoop
from jaxrec.engine.progress import ProgressBar
from jaxrec.engine.run_identity import compute_run_identity, keep_checkpoint_defaults
from jaxrec.errors import InputError, check_count
from jaxrec.evaluation import resolve_validation_metric
from jaxrec.evaluation.evaluator import exclude_trained_events
from jaxrec.models.base import Model
from jaxrec.models.ensemble import Ensemble
from jaxrec.serving.recommender import Recommender

MAX_VALIDATION_USERS = 50_000  # A sufficient sample for selecting an epoch.


def fit(
    model: Model,
    train: Interactions,
    *,
    validation: Holdout | None = None,
    epochs: int | None = None,
    patience: int | None = None,
    metric: str | None = None,
    seed: int = 0,
    start: Recommender | None = None,
    grow: Recommender | None = None,
    checkpoint: str | os.PathLike | None = None,
    resume: bool = False,
    devices: Sequence[Any] | Devices | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool = True,
) -> Recommender:
    """Trains a model.

    The members of an ensemble are trained one after another with these arguments. Its weights are fitted last.

    Args:
        model: The model. Options that are `AUTO` are derived from `train`.
        train: The training set.
        validation: A holdout for early stopping, usually `split.validation`.
        epochs: The maximum number of epochs. The default is in `model.schedule`.
        patience: Stop after this many validations without improvement. The default is in `model.schedule`.
        metric: The validation metric: by default "ndcg@10", or "rmse" for ratings.
        seed: The random seed. On a CPU, equal seeds give equal parameters.
        start: A fitted model of the same kind to warm-start from. `train` may have new events, users and items.
        grow: A model with fewer blocks that was fitted to `train`, to initialise this deeper one from.
        checkpoint: A directory for checkpoints. SIGINT and SIGTERM are then deferred until one is saved.
        resume: Whether to resume from the checkpoint, if there is one.
        devices: The JAX devices to use, by default all; or a `jaxrec.Devices`, which also controls sharding.
        callbacks: Functions that are called with an `Epoch` after every epoch. Returning True stops training.
        progress: Whether to show progress on standard error.

    Returns:
        A recommender with the parameters of the best epoch, or of the last epoch if there is no `validation`.
    """
    _check_argument_types(model, train, validation)
    for name, value, minimum in (("epochs", epochs, 1), ("patience", patience, 1), ("seed", seed, 0)):
        if value is not None:
            check_count(name, value, minimum, 2**31 - 1)
    if resume and checkpoint is None:
        raise InputError("`resume=True` requires `checkpoint=`, the directory to resume from.")
    if start is not None and grow is not None:
        raise InputError("`start` and `grow` both set the initial parameters. Pass only one of them.")
    seen = None if validation is None else validation.protocol.seen
    if train.rating_data is not None:
        data = train if len(train) else train.rating_data
        for_ratings = model.has_feedback_option and model.resolve(data, seen).predicts_ratings
        train = train.get_events(for_ratings=for_ratings)
    if validation is not None:
        validation = exclude_trained_events([EventSubset(train)], validation)
    model = warm_start.inherit_options(model, start or grow).resolve(train, seen)
    if resume and checkpoint:
        model = keep_checkpoint_defaults(model, Path(checkpoint), train, seen)
    metric = resolve_validation_metric(metric, model, validation)[0]
    if start is not None:
        warm_start.check_start(model, start, validation)
    initial_params = None if grow is None else warm_start.deepen_params(model, grow, train)

    if isinstance(model, Ensemble):
        shared: dict[str, Any] = {"epochs": epochs, "patience": patience, "seed": seed, "resume": resume}
        shared |= {"devices": devices, "callbacks": callbacks, "progress": progress}
        members = [
            fit(train=train, validation=validation, metric=metric, **shared, **member_arguments)
            for member_arguments in ensembling.get_member_arguments(model, start, checkpoint)
        ]
        return ensembling.build_ensemble(model, members, validation, metric)

    devices, (init_key, train_key) = Devices.from_devices(devices), jax.random.split(jax.random.key(seed))
    get_identity = cache(partial(compute_run_identity, model, train, validation, metric, seed, start))
    multihost.check_same_on_all_hosts(
        lambda: (get_identity(), epochs, patience, resume, checkpoint is None, devices.shard_tables),
        "The hosts differ in their data or settings. Every host needs the complete data and the same arguments.",
    )
    with translate_out_of_memory_errors(model, training=True), ExitStack() as stack:
        learner = model.learner(train, devices)
        if initial_params is not None:
            learner = learner.with_initial_params(initial_params) or learner
        if start is not None:
            learner = warm_start.warm_start_learner(model, learner, start, train, init_key)
        epochs = epochs or (model.schedule.epochs if validation is None else model.schedule.max_epochs)
        loop = TrainingLoop(
            model=model,
            learner=learner,
            build_recommender=partial(Recommender, model, train=train, seen=seen, devices=devices),
            validation=validation and validation.sample_users(MAX_VALIDATION_USERS),
            metric=metric,
            max_epochs=min(epochs, learner.max_epochs or epochs),
            patience=patience or model.schedule.patience,
            callbacks=callbacks,
            devices=devices,
        )
        checkpointer = None
        if checkpoint:
            checkpointer = stack.enter_context(open_checkpointer(Path(checkpoint), get_identity(), devices))
        state = loop.init(init_key, train_key)
        if checkpointer and resume:
            state = checkpointer.restore(state, model, loop.max_epochs)
        record: dict[str, Any] = {"metric": metric, "seed": int(seed), "resumed_at": state.epoch}
        with ProgressBar(state, loop.max_epochs, enabled=progress and multihost.is_primary_process()) as bar:
            state, record["cut_short"] = loop.run(state, train_key, checkpointer, bar)

    record |= learner.describe() | state.summarize()
    training = add_earlier_training(train, start.contents.training if start else ())
    return loop.build_recommender(state.best_params).with_contents(record=record, training=training)


def refit(model: Model, record: dict[str, Any], train: Interactions, **arguments: Any) -> Recommender:
    """Calls `fit` with `arguments`, for the number of epochs that validation selected in the run of `record`."""
    if not isinstance(model, Ensemble):
        return fit(model, train, epochs=record["best_epoch"], **arguments)
    overrides = ensembling.get_member_arguments(model, arguments.get("start"), arguments.get("checkpoint"))
    members = [
        refit(record=member_record, train=train, **arguments | member_arguments)
        for member_record, member_arguments in zip(record["members"], overrides, strict=True)
    ]
    return ensembling.build_ensemble(model, members)


def _check_argument_types(model: Any, train: Any, validation: Any) -> None:
    if not all(map(isinstance, (model, train, validation), (Model, Interactions, Holdout | None))):
        raise InputError(
            f"fit takes a Model, Interactions and a Holdout; got {type(model).__name__}, {type(train).__name__} "
            f"and {type(validation).__name__}. "
            "Example: fit(jaxrec.NextItNet(), split.train, validation=split.validation)."
        )
