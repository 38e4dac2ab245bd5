"""Ridge regression with many outputs, on the host."""

from typing import Any

import numpy as np
from scipy import sparse

MAX_CG_STEPS = 50


def fit_ridge(inputs: Any, outputs: np.ndarray, penalty: float) -> np.ndarray:
    """Returns the [F, K] ridge weights for dense or sparse [N, F] `inputs` and [N, K] `outputs`."""
    right_hand_side = inputs.T @ outputs
    shape, size = right_hand_side.shape, right_hand_side.size
    if not sparse.issparse(inputs):
        normal_matrix = inputs.T @ inputs + penalty * np.eye(shape[0])
        return np.linalg.solve(normal_matrix, right_hand_side).astype(np.float32)

    def apply_normal_matrix(flat: np.ndarray) -> np.ndarray:
        return (inputs.T @ (inputs @ flat.reshape(shape))).ravel() + penalty * flat

    # Sparse features may be too many for an [F, F] matrix.
    system = sparse.linalg.LinearOperator((size, size), apply_normal_matrix, dtype=right_hand_side.dtype)
    preconditioner = sparse.diags_array(1 / (inputs.power(2).sum(axis=0) + penalty).repeat(shape[1]))
    weights, _ = sparse.linalg.cg(
        system, right_hand_side.ravel(), rtol=1e-4, maxiter=MAX_CG_STEPS, M=preconditioner
    )
    return weights.reshape(shape)
