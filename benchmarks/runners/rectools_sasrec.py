"""RecTools' SASRec with the full softmax. Only the step is timed, and padding is not counted as targets."""

import harness
import numpy as np
import pandas as pd
import torch
import torch_loop
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import SASRecModel


def train(job: harness.Job, data: harness.BenchmarkData, clock: harness.Clock) -> None:
    options, device = job.options, torch_loop.get_device(job)
    times = pd.to_datetime(np.arange(len(data.events)), unit="s")
    columns = {
        Columns.User: data.event_users,
        Columns.Item: data.events,
        Columns.Weight: 1,
        Columns.Datetime: times,
    }
    wrapper = SASRecModel(
        n_blocks=options["blocks"],
        n_heads=options["heads"],
        n_factors=options["dim"],
        dropout_rate=options["dropout"],
        session_max_len=options["length"],
        batch_size=job.setting["batch_size"],
    )
    wrapper._build_model_from_dataset(Dataset.construct(pd.DataFrame(columns)))
    model, preparator = wrapper.lightning_model.to(device), wrapper.data_preparator
    model.on_train_start()

    # It renumbers the items, and drops those that only occur before a history's last `length` events.
    known_items = preparator.item_id_map.external_ids[preparator.n_item_extra_tokens :].astype(int)
    peer_indices = np.zeros(data.item_count + 1, np.int64)
    peer_indices[known_items + 1] = np.arange(len(known_items)) + preparator.n_item_extra_tokens

    def compute_loss(batch: dict) -> torch.Tensor:
        return model.loss_calculator(model.get_batch_logits(batch), batch["y"], batch["yw"])

    def score(users: np.ndarray, histories: list[np.ndarray]) -> torch.Tensor:
        rows = torch.as_tensor(peer_indices[harness.left_pad(histories, options["length"])], device=device)
        table = model.torch_model.item_model.get_all_embeddings()
        return model.torch_model.encode_sessions({"x": rows}, table)[:, -1] @ table[peer_indices[1:]].T

    batches = [
        ({name: x.to(device) for name, x in batch.items()}, int((batch["y"] > 0).sum()))
        for batch in preparator.get_dataloader_train()
    ]
    torch_loop.run_training(
        job,
        clock,
        torch_loop.create_adam_step(job, model, compute_loss),
        batches,
        torch_loop.create_scorer(model, score),
    )


if __name__ == "__main__":
    torch_loop.main(train, [1 << power for power in range(3, 11)], goal_batch_size=32)
