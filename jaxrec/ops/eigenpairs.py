"""Leading eigenpairs by randomised subspace iteration (Halko, Martinsson and Tropp, SIAM Review 2011)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

OVERSAMPLING = 64
ROUND_COUNT = 2
PRODUCTS_PER_ROUND = 3  # In float32, more products between orthonormalisations lose the small eigenvalues.


def find_leading_eigenpairs(
    multiply: Callable[[Any], Any], size: int, rank: int
) -> tuple[np.ndarray, np.ndarray]:
    """Approximates the largest eigenvalues of a positive semidefinite matrix, and their eigenvectors.

    Args:
        multiply: Returns the product of the matrix and a [size, N] array.
        size: The number of rows of the matrix.
        rank: The number of eigenpairs.

    Returns:
        R = min(rank, size) descending eigenvalues, and the [size, R] orthonormal eigenvectors.
    """
    basis: Any = np.random.default_rng(0).standard_normal((size, min(rank + OVERSAMPLING, size)), np.float32)
    with jax.default_matmul_precision("highest"):
        for _ in range(ROUND_COUNT):
            for _ in range(PRODUCTS_PER_ROUND):
                basis = multiply(basis)
            basis = jnp.linalg.qr(basis).Q
        values, rotation = np.linalg.eigh(jnp.einsum("ij,ik->jk", basis, multiply(basis)))
        return values[::-1][:rank], np.asarray(basis @ rotation[:, ::-1][:, :rank])
