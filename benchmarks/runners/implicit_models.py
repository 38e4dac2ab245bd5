"""implicit's ALS and BPR, through their own `fit`, on all cores or on a GPU."""

import math

import harness
import numpy as np
from implicit.als import AlternatingLeastSquares
from implicit.bpr import BayesianPersonalizedRanking
from scipy import sparse

BEST_GOWALLA_SETTINGS = {
    "ials": (AlternatingLeastSquares, {"alpha": 60, "regularization": 10}),
    "bpr": (BayesianPersonalizedRanking, {"learning_rate": 0.01, "regularization": 0.001}),
}


def train(job: harness.Job, data: harness.BenchmarkData, clock: harness.Clock) -> None:
    pairs = sparse.csr_matrix(
        (np.ones(len(data.events), np.float32), data.events, data.offsets),
        (len(data.offsets) - 1, data.item_count),
    )
    model_class, settings = BEST_GOWALLA_SETTINGS[job.model]
    model = model_class(
        job.options["dim"], **settings, iterations=1 << 30, use_gpu=job.platform != "cpu", random_state=0
    )

    def score(users: np.ndarray, histories: list[np.ndarray]) -> np.ndarray:
        cpu_model = model if job.platform == "cpu" else model.to_cpu()
        return cpu_model.user_factors[users] @ cpu_model.item_factors.T

    def record_epoch(epoch: int, seconds: float, *_: object) -> None:
        if not epoch:  # implicit's own timer excludes the set-up, as jaxrec's warm-up does.
            clock.start()
            clock.seconds = seconds
        clock.tick(pairs.nnz, score)

    model.fit(pairs, show_progress=False, callback=record_epoch)


if __name__ == "__main__":
    harness.main(train, lambda: math.nan)
