# %% [markdown] tags=["statement"]
# > My agent plays an episode, and then learns from each of its moves. I get the in-place error on
# > the second move. I know that I should repeat the forward pass, but I can't: the episode is
# > over, and playing again gives a different one.
#
# As in `cut_graph` of lesson 1, a policy gives probabilities, the agent draws a move, and the game
# pays a reward. But now each move affects the next, until the **episode** ends. A move's
# **return** is the sum of the rewards from that move onwards.
#
# The **REINFORCE** algorithm makes each move likelier in proportion to its return, by minimising
#
# $$L = -\sum_t \log p(\text{move}_t) \cdot \text{return}_t .$$
#
# The returns are plain numbers. The gradient comes only from the log-probabilities, each of which
# has the graph of its own forward pass.
#
# Repair `train_on_episodes(policy, optimizer, game, n_episodes)`. It must:
#
# - play `n_episodes` episodes, each with one call of `game.play(policy)`;
# - make **one update after each episode**, with the gradient of that episode's $L$ (a sum over
#   the moves, not a mean);
# - return a list with each episode's $L$ as a Python float.


# %% tags=["starter"] diagnosis="stale-graph"
def train_on_episodes(policy, optimizer, game, n_episodes):
    losses = []
    for _ in range(n_episodes):
        log_probs, returns = game.play(policy)
        total = 0.0
        for log_prob, move_return in zip(log_probs, returns):
            loss = -log_prob * move_return
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        losses.append(total)
    return losses


# %% tags=["try-it"]
policy, optimizer, game, n_episodes = gradclinic.example("episode_update")
train_on_episodes(policy, optimizer, game, n_episodes)


# %% tags=["solution"]
def train_on_episodes(policy, optimizer, game, n_episodes):
    losses = []
    for _ in range(n_episodes):
        log_probs, returns = game.play(policy)
        # Every term was computed at the same weights. One backward pass takes them all, and only
        # then does the step change those weights.
        loss = sum(-log_prob * move_return for log_prob, move_return in zip(log_probs, returns))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% accumulate tags=["right"]
def train_on_episodes(policy, optimizer, game, n_episodes):
    losses = []
    for _ in range(n_episodes):
        total = 0.0
        for log_prob, move_return in zip(*game.play(policy)):
            loss = -log_prob * move_return
            loss.backward()
            total += loss.item()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total)
    return losses


# %% stacked tags=["right"]
import torch


def train_on_episodes(policy, optimizer, game, n_episodes):
    losses = []
    for _ in range(n_episodes):
        log_probs, returns = game.play(policy)
        loss = -torch.stack(log_probs) @ torch.tensor(returns)
        policy.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% only_the_last_term tags=["wrong"] diagnosis="lost-terms"
def train_on_episodes(policy, optimizer, game, n_episodes):
    losses = []
    for _ in range(n_episodes):
        terms = [-log_prob * move_return for log_prob, move_return in zip(*game.play(policy))]
        optimizer.zero_grad()
        terms[-1].backward()
        optimizer.step()
        losses.append(sum(terms).item())
    return losses


# %% zeroing_between_terms tags=["wrong"] diagnosis="lost-terms"
def train_on_episodes(policy, optimizer, game, n_episodes):
    losses = []
    for _ in range(n_episodes):
        terms = [-log_prob * move_return for log_prob, move_return in zip(*game.play(policy))]
        for term in terms:
            optimizer.zero_grad()
            term.backward()
        optimizer.step()
        losses.append(sum(terms).item())
    return losses


# %% detached_terms tags=["wrong"] diagnosis="no-gradient"
def train_on_episodes(policy, optimizer, game, n_episodes):
    losses = []
    for _ in range(n_episodes):
        loss = sum(-log_prob.detach() * gain for log_prob, gain in zip(*game.play(policy)))
        optimizer.zero_grad()
        loss.requires_grad_().backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% mean_of_terms tags=["wrong"] diagnosis="wrong-scale"
def train_on_episodes(policy, optimizer, game, n_episodes):
    losses = []
    for _ in range(n_episodes):
        terms = [-log_prob * move_return for log_prob, move_return in zip(*game.play(policy))]
        optimizer.zero_grad()
        (sum(terms) / len(terms)).backward()
        optimizer.step()
        losses.append(sum(terms).item())
    return losses


# %% playing_again tags=["wrong"] diagnosis="wrong-schedule"
def train_on_episodes(policy, optimizer, game, n_episodes):
    losses = []
    for _ in range(n_episodes):
        _, returns = game.play(policy)
        log_probs, _ = game.play(policy)
        loss = sum(-log_prob * move_return for log_prob, move_return in zip(log_probs, returns))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
