"""The model registry."""

import inspect
from collections.abc import Mapping
from typing import Any

from jaxrec.errors import InputError, check_choice
from jaxrec.models.base import Model
from jaxrec.models.options import get_option_fields
from jaxrec.models.registry import Registry

MODELS = Registry(
    {
        "nextitnet": "jaxrec.models.sequential.nextitnet:NextItNet",
        "gated-scan": "jaxrec.models.sequential.gated_scan:GatedScan",
        "sasrec": "jaxrec.models.sequential.sasrec:SASRec",
        "grurec": "jaxrec.models.sequential.grurec:GRURec",
        "gru4rec": "jaxrec.models.sequential.gru4rec:GRU4Rec",
        "caser": "jaxrec.models.sequential.caser:Caser",
        "fmc": "jaxrec.models.sequential.markov:FMC",
        "fpmc": "jaxrec.models.sequential.markov:FPMC",
        "fossil": "jaxrec.models.sequential.fossil:Fossil",
        "fbgd": "jaxrec.models.whole_data.fbgd:FBGD",
        "ials": "jaxrec.models.whole_data.ials:IALS",
        "wals": "jaxrec.models.whole_data.wals:WALS",
        "eals": "jaxrec.models.whole_data.eals:EALS",
        "icd": "jaxrec.models.whole_data.icd:ICD",
        "bpr": "jaxrec.models.pairwise.bpr:BPR",
        "prfm": "jaxrec.models.pairwise.prfm:PRFM",
        "lambdafm": "jaxrec.models.pairwise.lambdafm:LambdaFM",
        "boostfm": "jaxrec.models.pairwise.boostfm:BoostFM",
        "gbpr": "jaxrec.models.pairwise.gbpr:GBPR",
        "social-bpr": "jaxrec.models.pairwise.social_bpr:SocialBPR",
        "geobpr": "jaxrec.models.pairwise.geobpr:GeoBPR",
        "pitf": "jaxrec.models.pairwise.pitf:PITF",
        "climf": "jaxrec.models.pairwise.climf:CLiMF",
        "tfmap": "jaxrec.models.pairwise.tfmap:TFMAP",
        "mf": "jaxrec.models.ratings.mf:MF",
        "fm": "jaxrec.models.ratings.fm:FM",
        "deepfm": "jaxrec.models.ratings.deepfm:DeepFM",
        "autorec": "jaxrec.models.ratings.autorec:AutoRec",
        "rbm": "jaxrec.models.ratings.rbm:RBM",
        "spectral-filter": "jaxrec.models.neighbours.spectral_filter:SpectralFilter",
        "item-knn": "jaxrec.models.neighbours.knn:ItemKNN",
        "user-knn": "jaxrec.models.neighbours.knn:UserKNN",
        "ease": "jaxrec.models.neighbours.ease:EASE",
        "last-item-knn": "jaxrec.models.neighbours.last_item:LastItemKNN",
        "session-popularity": "jaxrec.models.popularity:SessionPopularity",
        "popularity": "jaxrec.models.popularity:Popularity",
        "ensemble": "jaxrec.models.ensemble.model:Ensemble",
    }
)
"""The model classes by name. A class must be listed here for its saved models to load."""


def __getattr__(class_name: str) -> type[Model]:
    """Imports a built-in model class by its Python name, as in `jaxrec.models.IALS`."""
    for name, entry in MODELS.data.items():
        if isinstance(entry, str) and entry.endswith(f":{class_name}"):
            return MODELS[name]
    raise AttributeError(f"module {__name__!r} has no attribute {class_name!r}")


def create_model(name: str, options: Mapping[str, Any] | None = None) -> Model:
    """Returns the registered model `name`, in any letter case, with `options`."""
    check_choice("model", name.lower(), MODELS)
    return MODELS[name.lower()].from_options(options or {})


def restore_model(name: str, options: Mapping[str, Any]) -> Model:
    """Returns the model that was saved with these `options`, without those that have no effect."""
    check_choice("model", name, MODELS)
    return MODELS[name].from_stored_options(options)


def check_restorable(model: Model) -> None:
    """Raises if `create_model(model.name, model.options)` would return a model that scores differently."""
    for submodel in model.submodels:
        if submodel is not model:
            check_restorable(submodel)
    actual, registered = type(model), MODELS.get(model.name)
    # An unregistered name fails to load until its class is registered.
    if registered is None or registered is actual:
        return
    ignored = {"name", *registered.training_hooks, *get_option_fields(registered)}
    overridden = [
        name
        for name in dir(registered)
        if not name.startswith(("__", "_abc_"))
        and name not in ignored
        and inspect.getattr_static(actual, name, None) is not inspect.getattr_static(registered, name)
    ]
    if differences := overridden + sorted(get_option_fields(actual).keys() ^ get_option_fields(registered)):
        raise InputError(
            f"{actual.__name__} would load as {registered.__name__}, from which it differs in "
            f"{', '.join(differences[:5])}. Give the class its own name, and add it to jaxrec.MODELS "
            "under that name before loading."
        )
