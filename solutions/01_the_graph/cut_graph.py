# %% [markdown] tags=["statement"]
# > I collect my agent's log-probabilities in a list, turn the list into a tensor, and compute the
# > loss. `backward()` says that it *does not require grad and does not have a grad_fn*. But all of
# > my weights do require grad. I checked.
#
# This is a small piece of reinforcement learning, and here is all that you need of it. In each
# **round** of a game, an agent sees some clues and opens one of several doors. Its **policy** is a
# network that turns the clues into a probability for each door. The agent draws a door with those
# probabilities, and the game pays a **reward**, which may be negative.
#
# Nobody tells the agent which door was best, so there are no targets. Instead we make each choice
# likelier if it paid well, and less likely if it paid badly. Over $n$ rounds, we minimise
#
# $$L = -\frac{1}{n} \sum_i \log p(\text{door}_i) \cdot \text{reward}_i .$$
#
# Here $\log p$, the **log-probability**, rises and falls with the probability. So lowering $L$
# raises the probability of a door whose reward was positive.
#
# `game.play(policy)` plays one round. It returns the log-probability of the opened door, a tensor
# with one number that the policy computed, and the reward, a Python float.
#
# Repair `train_policy(policy, optimizer, game, n_updates, n_rounds)`. It must:
#
# - make `n_updates` updates, each straight after playing `n_rounds` new rounds;
# - use for each update the true gradient of $L$ over those rounds;
# - return a list with each update's $L$ as a Python float.


# %% tags=["starter"] diagnosis="no-gradient"
import torch


def train_policy(policy, optimizer, game, n_updates, n_rounds):
    losses = []
    for _ in range(n_updates):
        log_probs, rewards = [], []
        for _ in range(n_rounds):
            log_prob, reward = game.play(policy)
            log_probs.append(log_prob)
            rewards.append(reward)
        loss = -(torch.tensor(log_probs) * torch.tensor(rewards)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% tags=["try-it"]
policy, optimizer, game, n_updates, n_rounds = gradclinic.example("cut_graph")
train_policy(policy, optimizer, game, n_updates, n_rounds)


# %% tags=["solution"]
import torch


def train_policy(policy, optimizer, game, n_updates, n_rounds):
    losses = []
    for _ in range(n_updates):
        log_probs, rewards = [], []
        for _ in range(n_rounds):
            log_prob, reward = game.play(policy)
            log_probs.append(log_prob)
            rewards.append(reward)
        # stack is an operation that autograd records, so each log-probability keeps its path to
        # the weights. The rewards are plain numbers, with no history to lose.
        loss = -(torch.stack(log_probs) * torch.tensor(rewards)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% cat tags=["right"]
import torch


def train_policy(policy, optimizer, game, n_updates, n_rounds):
    losses = []
    for _ in range(n_updates):
        log_probs, rewards = zip(*[game.play(policy) for _ in range(n_rounds)])
        loss = -torch.cat([p.view(1) for p in log_probs]) @ torch.tensor(rewards) / n_rounds
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% backward_each_round tags=["right"]
def train_policy(policy, optimizer, game, n_updates, n_rounds):
    losses = []
    for _ in range(n_updates):
        total = 0.0
        for _ in range(n_rounds):
            log_prob, reward = game.play(policy)
            term = -log_prob * reward / n_rounds
            term.backward()
            total += term.item()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total)
    return losses


# %% requires_grad_on_the_loss tags=["wrong"] diagnosis="no-gradient"
import torch


def train_policy(policy, optimizer, game, n_updates, n_rounds):
    losses = []
    for _ in range(n_updates):
        log_probs, rewards = zip(*[game.play(policy) for _ in range(n_rounds)])
        loss = -(torch.tensor(log_probs) * torch.tensor(rewards)).mean()
        optimizer.zero_grad()
        loss.requires_grad_().backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% requires_grad_on_the_copy tags=["wrong"] diagnosis="no-gradient"
import torch


def train_policy(policy, optimizer, game, n_updates, n_rounds):
    losses = []
    for _ in range(n_updates):
        log_probs, rewards = zip(*[game.play(policy) for _ in range(n_rounds)])
        loss = -(torch.tensor(log_probs, requires_grad=True) * torch.tensor(rewards)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% only_the_last_round tags=["wrong"] diagnosis="lost-terms"
def train_policy(policy, optimizer, game, n_updates, n_rounds):
    losses = []
    for _ in range(n_updates):
        log_probs, rewards = zip(*[game.play(policy) for _ in range(n_rounds)])
        loss = -log_probs[-1] * rewards[-1]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% column_times_row tags=["wrong"] diagnosis="wrong-objective"
import torch


def train_policy(policy, optimizer, game, n_updates, n_rounds):
    losses = []
    for _ in range(n_updates):
        log_probs, rewards = zip(*[game.play(policy) for _ in range(n_rounds)])
        loss = -(torch.vstack(log_probs) * torch.tensor(rewards)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% playing_twice tags=["wrong"] diagnosis="wrong-schedule"
import torch


def train_policy(policy, optimizer, game, n_updates, n_rounds):
    losses = []
    for _ in range(n_updates):
        log_probs, rewards = zip(*[game.play(policy) for _ in range(n_rounds)])
        log_probs = [game.play(policy)[0] for _ in range(n_rounds)]
        loss = -(torch.stack(log_probs) * torch.tensor(rewards)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
