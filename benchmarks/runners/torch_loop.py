"""Code that the PyTorch peers share: the device, the precision, and a loop over precomputed batches."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import harness
import numpy as np
import torch

torch.set_float32_matmul_precision("high")
torch.backends.cudnn.benchmark = True
torch.manual_seed(0)

STEPS_PER_SYNCHRONIZATION = {"cpu": 1, "gpu": 16}


def get_device(job: harness.Job) -> torch.device:
    return torch.device("cpu" if job.platform == "cpu" else "cuda")


def create_autocast(job: harness.Job) -> torch.autocast:
    """Matches jaxrec's precision: bfloat16 products on a GPU, and float32 on a CPU."""
    return torch.autocast("cuda", torch.bfloat16, enabled=job.platform != "cpu", cache_enabled=False)


def create_adam_step(
    job: harness.Job, model: torch.nn.Module, compute_loss: Callable[[Any], torch.Tensor]
) -> Callable[[Any], None]:
    learning_rate, is_gpu = job.options["learning_rate"], job.platform != "cpu"
    adam = torch.optim.Adam(model.parameters(), learning_rate, fused=True, capturable=is_gpu)

    def step(batch: Any) -> None:
        adam.zero_grad()
        with create_autocast(job):
            value = compute_loss(batch)
        value.backward()
        adam.step()

    return step


def create_scorer(model: torch.nn.Module, score: Callable[..., torch.Tensor]) -> harness.Scorer:
    @torch.no_grad()
    def score_on_host(users: np.ndarray, histories: list[np.ndarray]) -> np.ndarray:
        model.eval()
        scores = score(users, histories).float().cpu().numpy()
        model.train()
        return scores

    return score_on_host


def run_training(
    job: harness.Job,
    clock: harness.Clock,
    step: Callable[[Any], None],
    batches: Sequence[tuple[Any, int]],
    scorer: harness.Scorer,
) -> None:
    """Cycles through `batches`, which are pairs of a batch and its number of unpadded targets."""

    def run_steps(step_count: int) -> int:
        target_count = 0
        for batch, batch_target_count in itertools.islice(stream, step_count):
            step(batch)
            target_count += batch_target_count
        if job.platform != "cpu":
            torch.cuda.synchronize()
        return target_count

    stream = itertools.cycle(batches)
    run_steps(STEPS_PER_SYNCHRONIZATION[job.platform])
    clock.start()
    while True:
        clock.tick(run_steps(STEPS_PER_SYNCHRONIZATION[job.platform]), scorer)


def main(train: harness.Train, batch_sizes: Sequence[int] = (), goal_batch_size: int | None = None) -> None:
    settings = [{"batch_size": size} for size in batch_sizes]
    harness.main(train, torch.cuda.max_memory_allocated, settings, {"batch_size": goal_batch_size})
