"""Times a step of training two small models, under the backend, Inductor and eager PyTorch."""

import copy
import os
import sys

from fairness import restart_keeping_memory

if __name__ == "__main__":
    restart_keeping_memory()
os.environ.setdefault("OMP_PROC_BIND", "true")
CORES = len(os.sched_getaffinity(0))  # binding narrows this once PyTorch loads
os.environ.setdefault("OPSMITH_NUM_THREADS", str(CORES))

import torch  # noqa: E402
from torch import nn  # noqa: E402
from worker import medians  # noqa: E402


def convolutional() -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    def stage(before: int, after: int) -> list[nn.Module]:
        return [
            nn.Conv2d(before, after, 3, padding=1, bias=False),
            nn.BatchNorm2d(after),
            nn.ReLU(),
        ]

    layers = [*stage(3, 32), *stage(32, 32), nn.MaxPool2d(2), *stage(32, 64), *stage(64, 64)]
    layers += [nn.MaxPool2d(2), *stage(64, 128), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return (
        nn.Sequential(*layers, nn.Linear(128, 10)),
        torch.randn(32, 3, 32, 32),
        torch.randint(10, (32,)),
    )


def transformer() -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    layers = (
        nn.TransformerEncoderLayer(192, 6, 768, 0.0, "gelu", batch_first=True, norm_first=True)
        for _ in range(3)
    )
    model = nn.Sequential(
        nn.Embedding(1000, 192), *layers, nn.LayerNorm(192), nn.Linear(192, 1000), nn.Flatten(0, 1)
    )
    return model, torch.randint(1000, (8, 128)), torch.randint(1000, (8 * 128,))


def stepper(model: nn.Module, x: torch.Tensor, labels: torch.Tensor, backend: str | None):
    model = copy.deepcopy(model)
    optimiser = torch.optim.SGD(model.parameters(), 0.01)

    def loss_of(x, labels):
        return nn.functional.cross_entropy(model(x), labels)

    forward = torch.compile(loss_of, backend=backend) if backend else loss_of

    def step() -> float:
        optimiser.zero_grad()
        (loss := forward(x, labels)).backward()
        optimiser.step()
        return loss.item()

    return step


if __name__ == "__main__":
    torch.set_num_threads(CORES)
    print(f"| {CORES} core(s), ms a step | opsmith | Inductor | eager | against Inductor |")
    for make in (convolutional, transformer):
        if sys.argv[1:] and make.__name__ not in sys.argv[1:]:
            continue
        torch.manual_seed(0)
        problem = make()
        steps = [stepper(*problem, backend) for backend in ("opsmith", "inductor", None)]
        ours, _, eager = ([step() for _ in range(10)] for step in steps)
        torch.testing.assert_close(ours, eager, rtol=1e-3, atol=0)
        times = medians(steps)
        cells = " | ".join(f"{t * 1e3:.1f}" for t in times)
        print(f"| {make.__name__} | {cells} | {times[1] / times[0]:.2f}x |", flush=True)
