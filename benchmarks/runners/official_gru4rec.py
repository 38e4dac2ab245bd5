"""The official GRU4Rec's own `fit`, from the user's checkout of hidasib/GRU4Rec_PyTorch_Official.

Filling its store of negatives for the first time counts as warm-up.
"""

import importlib
import sys

import harness
import numpy as np
import pandas as pd
import torch
import torch_loop


def train(job: harness.Job, data: harness.BenchmarkData, clock: harness.Clock) -> None:
    sys.path.insert(0, job.checkout)
    options, device = job.options, torch_loop.get_device(job)
    gru = importlib.import_module("gru4rec_pytorch").GRU4Rec(
        layers=[options["dim"]],
        n_epochs=1 << 30,
        n_sample=options["negatives"],
        sample_alpha=options["popularity_exponent"],
        dropout_p_embed=options["input_dropout"],
        dropout_p_hidden=options["dropout"],
        device=device,
        logq=1 if options["loss"] == "cross-entropy" else 0,
        **{name: options[name] for name in ("loss", "batch_size", "learning_rate", "momentum")},
    )
    lengths = np.diff(data.offsets)
    clicks = pd.DataFrame(
        {"SessionId": data.event_users, "ItemId": data.events, "Time": np.arange(len(data.events))}
    )
    clicks = clicks[(lengths > 1).repeat(lengths)]
    # It converts a Series of items to a tensor, which under pandas 3 requires an item with id 0.
    min_item = clicks.ItemId.min()
    clicks = clicks.assign(ItemId=clicks.ItemId - min_item)

    @torch.no_grad()
    def score(users: np.ndarray, histories: list[np.ndarray]) -> np.ndarray:
        peer_indices = gru.data_iterator.itemidmap.reindex(
            np.arange(-1, data.item_count) - min_item, fill_value=0
        ).to_numpy()
        rows = harness.left_pad(histories, max(map(len, histories)))
        state = [torch.zeros(len(rows), options["dim"], device=device)]
        for items in rows.T:
            gru.model.hidden_step(gru.model.Wy(torch.as_tensor(peer_indices[items], device=device)), state)
            state[0] *= torch.as_tensor(items > 0, device=device)[:, None]
        return (
            gru.model.score_items(state[0], gru.model.Wy.weight, gru.model.By.weight)
            .cpu()
            .numpy()[:, peer_indices[1:]]
        )

    # Its loop reads each step's loss from the device, so each call means that the previous step has finished.
    original_loss, pending_counts = gru.loss_function, []

    def compute_timed_loss(scores: torch.Tensor, columns: torch.Tensor, stream_count: int) -> torch.Tensor:
        if pending_counts:
            clock.tick(pending_counts.pop(), score)
        else:
            clock.start()
        pending_counts.append(int(stream_count))
        return original_loss(scores, columns, stream_count)

    gru.loss_function = compute_timed_loss
    gru.fit(clicks, compatibility_mode=False)  # That mode only initialises weights, with NumPy 1.x.


if __name__ == "__main__":
    torch_loop.main(train)
