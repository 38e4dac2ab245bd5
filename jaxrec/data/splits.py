"""Splitting interaction data into a training set and holdouts."""

from dataclasses import dataclass, replace

import numpy as np

from jaxrec.data.holdout import Holdout, Predict, Protocol
from jaxrec.data.interactions import Interactions
from jaxrec.data.merge import merge, merge_for_warm_start
from jaxrec.data.queries import Seen, get_default_seen
from jaxrec.data.split_methods import ORDERED_METHODS, SPLIT_METHODS, mask_latest_sessions
from jaxrec.data.targets import build_holdout, check_ordered, count_skipped, find_protocol_copies
from jaxrec.errors import InputError, check_choice

# Enough to select an epoch. More would shrink the training set and slow down every validation.
MAX_VALIDATION_EVENTS = 25_000


@dataclass(frozen=True, eq=False)
class Split:
    """A training set and its holdouts.

    Attributes:
        train: The training events.
        validation: The validation holdout, or None if it would have no query.
        test: The test holdout, or None if it would have no query.
        before_test: The training and validation events: all that a refit may train on.
        interactions: All events.
        in_test: Boolean mask of the events of `interactions` that are not in `before_test`.
        protocol: The protocol of the test set.
        in_validation: Boolean mask of the events of `before_test` that are not in `train`.
    """

    train: Interactions
    validation: Holdout | None
    test: Holdout | None
    before_test: Interactions
    interactions: Interactions
    in_test: np.ndarray
    protocol: Protocol
    in_validation: np.ndarray

    def get_event_mask(self, subset: Interactions) -> np.ndarray:
        """Masks the events of `interactions` that are in `subset`, which is `train` or `before_test`."""
        mask = ~self.in_test
        if subset is not self.before_test:
            mask[~self.in_test] = ~self.in_validation
        return mask


def split(
    data: Interactions,
    method: str | None = None,
    *,
    test: Interactions | None = None,
    validation: Interactions | None = None,
    known: Interactions | None = None,
    predict: Predict | None = None,
    seen: Seen | None = None,
    test_fraction: float | None = None,
    validation_fraction: float | None = None,
    seed: int = 0,
) -> Split:
    """Holds out a test set, and then a validation set from the remaining events by the same method.

    Args:
        data: The events to split.
        method: "last", "time", "fraction", "random", "users" or "none". By default it is inferred from `data`.
        test: Separate test data. `method` then only selects the validation events from `data`.
        validation: Separate validation data. It requires `test`.
        known: Earlier data. All of it is used for training; only the events that `data` adds are held out.
        predict: The task. "next" predicts each held-out event from all earlier events, and "last" only the last
            event of a history. "set" predicts all of a user's held-out events from one ranking. "rating"
            predicts their values. The default is "next" if the split respects order, and otherwise "set".
        seen: Whether the items of a query's history stay candidates ("keep") or not ("remove"). The default is
            "keep" if repeats are common.
        test_fraction: The fraction of events to test on: by default 0.1, and 0.2 for "fraction".
        validation_fraction: The fraction of events to validate on: by default 0.1, but at most 25,000 events.
        seed: The seed of the random methods.

    Returns:
        The training set, and the validation and test holdouts.
    """
    for name, value in (("data", data), ("test", test), ("validation", validation), ("known", known)):
        if not isinstance(value, Interactions) and (value is not None or name == "data"):
            raise InputError(
                f"{name} must be Interactions, as jaxrec.read returns; got {type(value).__name__}."
            )
    if validation is not None and test is None:
        raise InputError("A validation file needs a test file. Pass `test=` too.")
    for_ratings = predict == "rating"
    data = data.get_events(for_ratings=for_ratings)
    test = None if test is None else test.get_events(for_ratings=for_ratings)
    validation = None if validation is None else validation.get_events(for_ratings=for_ratings)
    is_new = np.ones(len(data), bool)
    if known is not None:
        data, is_new = merge_for_warm_start(known, data)
    data = replace(data, task="rating" if for_ratings else "ranking", rating_data=None)
    method = method or (_get_default_method(data) if test is None else _infer_method(data, test))
    _check_arguments(data, method, test_fraction, validation_fraction, seed)
    predict = predict or ("next" if data.ordered and method != "random" else "set")
    mask_events, rng, new_event_count = SPLIT_METHODS[method], np.random.default_rng(seed), int(is_new.sum())
    if method == "time" and (data.has_short_histories or data.sessions is not None):
        mask_events = mask_latest_sessions

    def select_held_out(events: Interactions, is_eligible: np.ndarray, fraction: float) -> np.ndarray:
        """A random split puts a copy on the side of its original. Ordered splits preserve order instead."""
        copies = originals = np.empty(0, int)
        if method == "random":
            copies, originals = find_protocol_copies(events, method, predict)
        mask = is_eligible.copy()
        mask[copies] = False
        if mask.all():
            return mask_events(events, fraction, rng)
        if mask.any():
            mask[mask.copy()] = mask_events(events.select(mask), fraction, rng)
        mask[copies] = mask[originals] & is_eligible[copies]
        return mask

    before_test = train = data
    if validation is not None:
        before_test, in_validation = merge(data, validation)
    if test is None:
        in_test = select_held_out(data, is_new, test_fraction or (0.2 if method == "fraction" else 0.1))
        all_events, before_test, is_new = data, data.select(~in_test), is_new[~in_test]
    else:
        all_events, in_test = merge(before_test, test)
    if validation is None:
        validation_size = (validation_fraction or 0.1) * new_event_count
        if validation_fraction is None and method != "fraction":
            validation_size = min(validation_size, MAX_VALIDATION_EVENTS)
        in_validation = select_held_out(before_test, is_new, min(validation_size / is_new.sum(), 1))
        train = before_test.select(~in_validation)

    method_protocol = Protocol(method, predict, seen or get_default_seen(train))
    file_protocol = replace(method_protocol, split="given")
    validation_protocol = method_protocol if validation is None else file_protocol
    protocol = method_protocol if test is None else file_protocol
    validation_set = build_holdout(before_test, in_validation, validation_protocol)
    skipped = None if test is None else count_skipped(test, in_test)
    test_set = build_holdout(all_events, in_test, protocol, skipped)
    return Split(train, validation_set, test_set, before_test, all_events, in_test, protocol, in_validation)


def _infer_method(train: Interactions, test: Interactions) -> str:
    """Returns the method that would have produced the separate file `test`."""
    continues_users = train.named and test.named and np.mean(train.users.find(test.users.ids) >= 0) > 0.5
    if not train.ordered or train.task == "rating":
        return "random" if continues_users else "users"
    if not continues_users:
        return "time"
    return "last" if np.median(test.lengths) == 1 else "fraction"


def _get_default_method(data: Interactions) -> str:
    if not data.ordered or data.task == "rating":
        return "random"
    return "time" if data.has_short_histories else "last"


def _check_arguments(
    data: Interactions, method: str, test_fraction: float | None, validation_fraction: float | None, seed: int
) -> None:
    check_choice("split", method, SPLIT_METHODS)
    if method in ORDERED_METHODS:
        check_ordered(data, f"The {method!r} split")
    fractions = [fraction for fraction in (test_fraction, validation_fraction) if fraction is not None]
    if not all(fraction > 0 for fraction in fractions) or sum(fractions) >= 1:
        raise InputError(
            "The fractions `test_fraction` and `validation_fraction` must be above 0 and sum to less than 1; "
            f"got {' and '.join(map(str, fractions))}."
        )
    if fractions and method in ("last", "none"):
        raise InputError(
            f"The {method!r} split takes no fractions. Use one that does, such as `method='fraction'`."
        )
    if seed < 0:
        raise InputError(f"`seed` must be non-negative; got {seed}.")
