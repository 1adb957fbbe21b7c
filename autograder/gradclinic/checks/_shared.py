"""Pieces that several exercises' problems and checks are built from."""

from __future__ import annotations

import itertools
import math

import torch
from torch import nn
from torch.distributions import Categorical

# Below this chance, a run of all-greedy or all-equal actions was not sampled.
IMPLAUSIBLE = 1e-12


def mlp(*widths: int) -> nn.Sequential:
    """Linear layers with tanh between them."""
    layers: list[nn.Module] = []
    for n_in, n_out in itertools.pairwise(widths):
        layers += [nn.Linear(n_in, n_out), nn.Tanh()]
    return nn.Sequential(*layers[:-1])


def regression_loss(variant: int) -> nn.Module:
    """Not always the same one, so that an answer has to use the `loss_fn` that it is given."""
    return nn.MSELoss() if variant == 0 else nn.HuberLoss(delta=2.0)


def weighted_sum(inputs: torch.Tensor, width: int) -> torch.Tensor:
    """Targets that depend on the inputs, so that there is something to learn."""
    return inputs @ torch.randn(inputs.shape[-1], width).to(inputs.device) / inputs.shape[-1] ** 0.5


def were_not_sampled(actions: torch.Tensor, logits: torch.Tensor) -> bool:
    """Whether the actions were always the likeliest or always the same, beyond any chance."""
    choices = Categorical(logits=logits)
    fixed = (actions == choices.mode).all() or (actions == actions[0]).all()
    return bool(fixed and choices.log_prob(actions).sum() < math.log(IMPLAUSIBLE))
