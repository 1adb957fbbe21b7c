# %% [markdown] tags=["statement"]
# > I added a gradient penalty to my critic. Nothing raises, and the penalty shows up in the loss
# > that I log. But whatever strength I give it, I end with exactly the same weights.
#
# A **critic** gives each point a score, and learns to score real points above fake ones. Left
# alone, it would do that by growing ever steeper. So a **gradient penalty**, as in a Wasserstein
# GAN, holds its slope near 1 at points between the real and the fake ones. A point's **slope** is
# the gradient of its score with respect to the point itself. Each score depends only on its own
# point, so the gradient of the summed scores holds every point's slope, one in each row.
#
# Repair `train_critic(critic, optimizer, batches, strength)`. `batches` is a list of
# `(real, fake, share)`, where `share` says how far each point in between lies from its fake
# towards its real point. The starter computes the right *value* of the loss. The function must:
#
# - make **one update for each batch**, in order, on that loss, `gap + strength * penalty`;
# - use the true gradient of **both terms**, and nothing else;
# - return a list with each batch's loss, from just before its update, as a Python float.


# %% tags=["starter"] diagnosis="lost-terms"
import torch


def train_critic(critic, optimizer, batches, strength):
    losses = []
    for real, fake, share in batches:
        optimizer.zero_grad()
        gap = critic(fake).mean() - critic(real).mean()

        between = (share * real + (1 - share) * fake).requires_grad_()
        (slopes,) = torch.autograd.grad(critic(between).sum(), between, retain_graph=True)
        penalty = (slopes.norm(dim=1) - 1).square().mean()

        loss = gap + strength * penalty
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% tags=["try-it"]
for strength in (0.0, 5.0):
    critic, optimizer, batches, _ = gradclinic.example("gradient_penalty")
    losses = train_critic(critic, optimizer, batches, strength)
    weight = critic[0].weight[0, 0].item()
    print(f"strength {strength}:  last loss {losses[-1]:7.4f}   one of the weights {weight:.6f}")


# %% tags=["solution"]
import torch


def train_critic(critic, optimizer, batches, strength):
    losses = []
    for real, fake, share in batches:
        optimizer.zero_grad()
        gap = critic(fake).mean() - critic(real).mean()

        between = (share * real + (1 - share) * fake).requires_grad_()
        # create_graph records this backward pass, so slopes has a history that leads to the
        # critic's weights. It retains the forward graph too.
        (slopes,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = (slopes.norm(dim=1) - 1).square().mean()

        loss = gap + strength * penalty
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% torch_func_and_two_backward_passes tags=["right"]
import torch


def train_critic(critic, optimizer, batches, strength):
    slope_at_each = torch.func.vmap(torch.func.grad(lambda point: critic(point).squeeze()))
    losses = []
    for real, fake, share in batches:
        gap = critic(fake).mean() - critic(real).mean()
        gap.backward()
        slopes = slope_at_each(torch.lerp(fake, real, share))
        penalty = strength * (slopes.norm(dim=1) - 1).square().mean()
        penalty.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(gap.item() + penalty.item())
    return losses


# %% grad_outputs tags=["right"]
import torch


def train_critic(critic, optimizer, batches, strength):
    losses = []
    for real, fake, share in batches:
        optimizer.zero_grad()
        gap = critic(fake).mean() - critic(real).mean()

        between = (share * real + (1 - share) * fake).requires_grad_()
        scores = critic(between)
        (slopes,) = torch.autograd.grad(scores, between, torch.ones_like(scores), create_graph=True)
        penalty = (slopes.norm(dim=1) - 1).square().mean()

        loss = gap + strength * penalty
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% requires_grad_on_the_penalty tags=["wrong"] diagnosis="lost-terms"
import torch


def train_critic(critic, optimizer, batches, strength):
    losses = []
    for real, fake, share in batches:
        optimizer.zero_grad()
        gap = critic(fake).mean() - critic(real).mean()

        between = (share * real + (1 - share) * fake).requires_grad_()
        (slopes,) = torch.autograd.grad(critic(between).sum(), between, retain_graph=True)
        penalty = (slopes.norm(dim=1) - 1).square().mean()

        loss = gap + strength * penalty.requires_grad_()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% requires_grad_on_the_slopes tags=["wrong"] diagnosis="lost-terms"
import torch


def train_critic(critic, optimizer, batches, strength):
    losses = []
    for real, fake, share in batches:
        optimizer.zero_grad()
        gap = critic(fake).mean() - critic(real).mean()

        between = (share * real + (1 - share) * fake).requires_grad_()
        (slopes,) = torch.autograd.grad(critic(between).sum(), between, retain_graph=True)
        penalty = (slopes.requires_grad_().norm(dim=1) - 1).square().mean()

        loss = gap + strength * penalty
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% penalty_dropped tags=["wrong"] diagnosis="lost-terms"
def train_critic(critic, optimizer, batches, strength):
    losses = []
    for real, fake, _ in batches:
        loss = critic(fake).mean() - critic(real).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% slopes_from_backward tags=["wrong"] diagnosis="stray-gradient"
import torch


def train_critic(critic, optimizer, batches, strength):
    losses = []
    for real, fake, share in batches:
        optimizer.zero_grad()
        gap = critic(fake).mean() - critic(real).mean()

        between = (share * real + (1 - share) * fake).requires_grad_()
        critic(between).sum().backward(create_graph=True)
        slopes = between.grad
        penalty = (slopes.norm(dim=1) - 1).square().mean()

        loss = gap + strength * penalty
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% slopes_of_the_mean tags=["wrong"] diagnosis="wrong-objective"
import torch


def train_critic(critic, optimizer, batches, strength):
    losses = []
    for real, fake, share in batches:
        optimizer.zero_grad()
        gap = critic(fake).mean() - critic(real).mean()

        between = (share * real + (1 - share) * fake).requires_grad_()
        (slopes,) = torch.autograd.grad(critic(between).mean(), between, create_graph=True)
        penalty = (slopes.norm(dim=1) - 1).square().mean()

        loss = gap + strength * penalty
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
