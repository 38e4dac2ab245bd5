"""RecBole's NextItNet, Caser and GRU4Rec, which is trained through time like GRURec. Only the step is timed."""

from types import SimpleNamespace

import harness
import numpy as np
import torch
import torch_loop
from recbole.model.sequential_recommender.caser import Caser
from recbole.model.sequential_recommender.gru4rec import GRU4Rec
from recbole.model.sequential_recommender.nextitnet import NextItNet

MODELS = {"nextitnet": NextItNet, "grurec": GRU4Rec, "caser": Caser}
# In all precomputed batches. A run to the goal uses fewer.
MAX_POSITIONS = {"cpu": 1 << 23, "gpu": 1 << 30}


def build_config(job: harness.Job) -> dict:
    options = job.options
    return {
        "USER_ID_FIELD": "user",
        "ITEM_ID_FIELD": "item",
        "LIST_SUFFIX": "_list",
        "ITEM_LIST_LENGTH_FIELD": "length",
        "NEG_PREFIX": "neg_",
        "MAX_ITEM_LIST_LENGTH": options["length"],
        "device": torch_loop.get_device(job),
        "loss_type": "BPR" if options.get("loss") == "logistic" else "CE",
        "embedding_size": options["dim"],
        "hidden_size": options["dim"],
        "dropout_prob": options["dropout"],
        "reg_weight": 1e-5,
        "num_layers": options.get("blocks"),
        "block_num": options.get("blocks", 0) // 2,  # It counts pairs of blocks.
        "dilations": [1, 4],
        "kernel_size": 3,
        "nh": options.get("horizontal_filters"),
        "nv": options.get("vertical_filters"),
    }


def train(job: harness.Job, data: harness.BenchmarkData, clock: harness.Clock) -> None:
    device, length, batch_size = torch_loop.get_device(job), job.options["length"], job.setting["batch_size"]
    dataset = SimpleNamespace(
        num=lambda field: data.item_count + 1, user_num=len(data.offsets)
    )  # Both pad with 0.
    model = MODELS[job.model](build_config(job), dataset).to(device)
    event_users, rng = data.event_users, np.random.default_rng(0)

    def build_inputs(events: np.ndarray, starts: np.ndarray, stops: np.ndarray, users: np.ndarray) -> dict:
        """Returns rows that are right-padded for the GRU and left-padded for the convolutions, as each expects."""
        lengths = np.minimum(stops - starts, length)
        event_indices = (stops - (lengths if job.model == "grurec" else length))[:, None] + np.arange(length)
        items = np.where(
            (event_indices >= starts[:, None]) & (event_indices < stops[:, None]),
            events.take(event_indices, mode="clip") + 1,
            0,
        )
        return {"item_list": items, "length": lengths, "user": users + 1}

    def to_tensors(arrays: dict) -> dict:
        return {name: torch.as_tensor(x, dtype=torch.int64, device=device) for name, x in arrays.items()}

    def build_batch(event_indices: np.ndarray) -> dict:
        targets = {
            "item": data.events[event_indices] + 1,
            "neg_item": rng.integers(1, data.item_count + 1, len(event_indices)),
        }
        return to_tensors(
            build_inputs(
                data.events,
                data.offsets[event_users[event_indices]],
                event_indices,
                event_users[event_indices],
            )
            | targets
        )

    def score(users: np.ndarray, histories: list[np.ndarray]) -> torch.Tensor:
        offsets = np.cumsum([0, *map(len, histories)])
        return model.full_sort_predict(
            to_tensors(build_inputs(np.concatenate(histories), offsets[:-1], offsets[1:], users))
        )[:, 1:]

    targets = rng.permutation(np.flatnonzero(np.diff(event_users, prepend=-1) == 0))[
        : MAX_POSITIONS[job.platform] // length
    ]
    batches = [
        (build_batch(event_indices), batch_size)
        for event_indices in np.resize(targets, (-(-len(targets) // batch_size), batch_size))
    ]
    step = torch_loop.create_adam_step(job, model, model.calculate_loss)
    torch_loop.run_training(job, clock, step, batches, torch_loop.create_scorer(model, score))


if __name__ == "__main__":
    torch_loop.main(train, [1 << power for power in range(7, 15)], goal_batch_size=512)
