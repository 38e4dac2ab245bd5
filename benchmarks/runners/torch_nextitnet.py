"""The paper's NextItNet in tuned PyTorch: all positions are targets, the loss is compiled, Adam is fused, and on a
GPU the whole step is one CUDA graph. Histories are cut into windows, and padding is not counted.
"""

from collections.abc import Callable

import harness
import numpy as np
import torch
import torch_loop
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, dim: int, dilation: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv1d(dim, dim, 3, dilation=dilation * factor) for factor in (1, 2))
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x
        for conv, norm in zip(self.convs, self.norms, strict=True):
            y = functional.relu(norm(conv(functional.pad(y.mT, (2 * conv.dilation[0], 0))).mT))
        return x + y


def capture_cuda_graph(
    step: Callable[[torch.Tensor], None], example: torch.Tensor
) -> Callable[[torch.Tensor], None]:
    input_buffer, graph = example.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step(input_buffer)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step(input_buffer)

    def replay(rows: torch.Tensor) -> None:
        input_buffer.copy_(rows)
        graph.replay()

    return replay


def train(job: harness.Job, data: harness.BenchmarkData, clock: harness.Clock) -> None:
    device = torch_loop.get_device(job)
    dim, length, batch_size, block_count = (
        job.options[name] for name in ("dim", "length", "batch_size", "blocks")
    )
    body = nn.Sequential(
        nn.Embedding(data.item_count + 1, dim),
        *(Block(dim, (1, 4)[n % 2]) for n in range(block_count)),
        nn.ReLU(),
    )
    head = nn.Linear(dim, data.item_count)
    nn.init.normal_(body[0].weight, std=0.02)
    model = nn.ModuleList([body, head]).to(device)

    def compute_loss(rows: torch.Tensor) -> torch.Tensor:
        targets = torch.where(rows[:, :-1] > 0, rows[:, 1:] - 1, -100)
        return functional.cross_entropy(head(body(rows[:, :-1])).flatten(0, 1).float(), targets.flatten())

    def score(users: np.ndarray, histories: list[np.ndarray]) -> torch.Tensor:
        return head(body(torch.as_tensor(harness.left_pad(histories, length), device=device))[:, -1])

    sequences = np.split(data.events, data.offsets[1:-1])
    windows = [sequence[:stop] for sequence in sequences for stop in range(len(sequence), 1, -length)]
    rows = np.random.default_rng(0).permutation(harness.left_pad(windows, length + 1))
    rows = torch.as_tensor(
        np.resize(rows, (-(-len(rows) // batch_size), batch_size, length + 1)), dtype=torch.int64
    )
    batches = [(batch.to(device), int((batch[:, :-1] > 0).sum())) for batch in rows]
    step = torch_loop.create_adam_step(job, model, torch.compile(compute_loss, dynamic=False))
    if job.platform != "cpu":
        step = capture_cuda_graph(step, batches[0][0])
    torch_loop.run_training(job, clock, step, batches, torch_loop.create_scorer(model, score))


if __name__ == "__main__":
    torch_loop.main(train)
