"""Affine maps of dense vectors. A map is [V + 1, K]: V rows of weights, and then the intercept."""

from collections.abc import Mapping

import numpy as np

from jaxrec.data.features import Features

MAX_COMPONENTS = 192
MAX_SAMPLE_ROWS = 50_000


def fit_whitening(features: Features, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Returns, for each kind of vector, the map to its principal components over the Boolean mask `rows`.

    The results have mean 0 and a mean squared norm of 1, whatever the vectors' offset and scale. Each component
    is divided by the square root of its variance plus the mean variance. That levels the strong components, but
    does not amplify noise, or make the items of a small catalogue equidistant.
    """
    maps = {}
    for kind, vectors in sorted(features.vectors.items()):
        indices = np.flatnonzero(rows & vectors.any(axis=1))
        sample = vectors[indices[:: len(indices) // MAX_SAMPLE_ROWS + 1]].astype(np.float64)
        mean = sample.sum(axis=0) / max(len(sample), 1)
        sample -= mean
        variances, directions = np.linalg.eigh(sample.T @ sample / max(len(sample), 1))
        count = np.clip(len(sample) - 1, 1, MAX_COMPONENTS)
        variances, directions = variances[::-1][:count].clip(0), directions[:, ::-1][:, :count]
        # The sign of an eigenvector is arbitrary, and a checkpoint may resume with another LAPACK.
        weights = directions * np.sign(directions[abs(directions).argmax(axis=0), np.arange(len(variances))])
        if variances.any():
            divisors = variances + variances.mean()
            weights /= np.sqrt(divisors * (variances / divisors).sum())
        else:
            weights[:] = 0
        maps[kind] = np.vstack([weights, -mean @ weights]).astype(np.float32)
    return maps


def apply_maps(features: Features, maps: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """Returns the [rows, K] result of each of `maps`, in the order of their kinds. A missing vector gives 0."""
    pairs = ((features.vectors[kind], np.asarray(maps[kind])) for kind in sorted(maps))
    return [vectors @ map_[:-1] + vectors.any(axis=1, keepdims=True) * map_[-1] for vectors, map_ in pairs]
