"""jaxrec, through its public learner. The time includes sampling and building batches."""

import itertools

import harness
import jax
import numpy as np

import jaxrec
from jaxrec.data.queries import Queries
from jaxrec.data.ragged import Ragged
from jaxrec.data.vocabulary import Vocabulary
from jaxrec.distributed.devices import Devices


def train(job: harness.Job, data: harness.BenchmarkData, clock: harness.Clock) -> None:
    ids = Vocabulary.from_ids(range(len(data.offsets) - 1)), Vocabulary.from_ids(range(data.item_count))
    interactions = jaxrec.Interactions(*ids, data.offsets, data.events, "file")
    model = jaxrec.MODELS[job.model](**job.options).resolve(
        interactions, "remove" if data.removes_seen else "keep"
    )
    devices, key = Devices.from_devices(jax.local_devices()[: job.devices]), jax.random.key(0)
    learner = model.learner(interactions, devices.members)
    # A whole-data epoch is one dispatch, as a block of gradient steps is.
    blocks = getattr(learner, "blocks", lambda key: [None])
    run = getattr(learner, "run", lambda state, _, key: learner.epoch(state, key))
    jax.block_until_ready(run(learner.init(key), next(iter(blocks(key))), jax.random.fold_in(key, 0)))
    state, stats = jax.block_until_ready(learner.init(key)), None

    def score(users: np.ndarray, histories: list[np.ndarray]) -> np.ndarray:
        params = learner.params(state)
        return model.score(params, model.encode(params, Queries(users, Ragged.from_rows(histories)), devices))

    clock.start()
    for epoch in itertools.count():
        for block in blocks(epoch_key := jax.random.fold_in(key, epoch)):
            if stats is not None:
                clock.tick(float(jax.block_until_ready((state, stats))[1].targets), score)
            state, stats = run(state, block, epoch_key)


if __name__ == "__main__":
    harness.main(train, lambda: jax.local_devices()[0].memory_stats()["peak_bytes_in_use"])
