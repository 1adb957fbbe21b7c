"""What `watch` costs in time and memory, beside a plain run and PyTorch's anomaly mode.

Exits with 1 if a target is missed.
"""

from __future__ import annotations

import gc
import platform
import sys
import time
import tracemalloc
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from gradclinic.diagnosis import watch

ROUNDS = 9
WIDE_TARGET = 1.3
MEMORY_STEPS = 10_000
MEMORY_TARGET_KIB = 64
MODES: dict[str, Callable[[], AbstractContextManager[object]]] = {
    "plain": nullcontext,
    "watch": lambda: watch(show=False),
    "anomaly": torch.autograd.detect_anomaly,
}


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(16, 64, batch_first=True), nn.Linear(64, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0][:, -1])


def mlp(inputs: int, width: int) -> nn.Module:
    hidden = [nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(width, 1))


def trainer(model: nn.Module, x: Tensor) -> Callable[[int], None]:
    optimizer, y = torch.optim.Adam(model.parameters(), lr=1e-5), torch.randn(len(x), 1)

    def train(steps: int) -> None:
        for _ in range(steps):
            loss = nn.functional.mse_loss(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return train


def milliseconds_a_step(train: Callable[[int], None], steps: int) -> dict[str, float]:
    """The best round of each mode, in processor time. The modes take turns within a round."""
    best = dict.fromkeys(MODES, float("inf"))
    for _ in range(ROUNDS):
        for name, mode in MODES.items():
            start = time.process_time()
            with mode():
                train(steps)
            best[name] = min(best[name], 1000 * (time.process_time() - start) / steps)
    return best


def memory_growth_kib(train: Callable[[int], None]) -> float:
    """How much more Python holds after all the steps than after the first tenth."""

    def held() -> int:
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    with watch(show=False):
        train(MEMORY_STEPS // 10)
        early = held()
        train(MEMORY_STEPS - MEMORY_STEPS // 10)
        late = held()
    tracemalloc.stop()
    return (late - early) / 1024


def main() -> int:
    warnings.filterwarnings("ignore", "Anomaly Detection has been enabled")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    tiny = trainer(mlp(8, 16), torch.randn(16, 8))
    workloads = {
        "tiny MLP": (tiny, 200),
        "LSTM": (trainer(Recurrent(), torch.randn(32, 20, 16)), 60),
        "512-wide MLP": (trainer(mlp(512, 512), torch.randn(256, 512)), 20),
    }
    print(f"torch {torch.__version__}, Python {platform.python_version()}, one thread")
    print(f"{'':14}{'plain ms':>10}{'watch':>9}{'anomaly':>9}")
    misses = []
    for name, (train, steps) in workloads.items():
        times = milliseconds_a_step(train, steps)
        watched, anomaly = times["watch"] / times["plain"], times["anomaly"] / times["plain"]
        print(f"{name:14}{times['plain']:10.2f}{watched:8.2f}x{anomaly:8.2f}x")
        if watched > anomaly:
            misses.append(f"{name}: {watched:.2f}x is slower than anomaly mode's {anomaly:.2f}x")
        if name == "512-wide MLP" and watched > WIDE_TARGET:
            misses.append(f"{name}: {watched:.2f}x is above {WIDE_TARGET}x")
    growth = memory_growth_kib(tiny)
    print(f"memory growth from step {MEMORY_STEPS // 10} to {MEMORY_STEPS}: {growth:+.0f} KiB")
    if growth > MEMORY_TARGET_KIB:
        misses.append(f"memory: {growth:.0f} KiB is above {MEMORY_TARGET_KIB} KiB")
    print("\n".join(f"MISSED {miss}" for miss in misses) or "every target is met")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
