# %% [markdown] tags=["statement"]
# > My network has one trunk and two heads. The price gradient is much longer than the class
# > gradient, so I clip each by itself before I add them. The very first batch says that I am
# > *trying to backward through the graph a second time*.
#
# To **clip** a gradient is to shrink it to the length `max_norm` if it is longer than that. The
# length is taken over all the parameters together, as `clip_grad_norm_` does.
#
# Repair `train_two_tasks(model, optimizer, batches, max_norm)`. `batches` is a list of
# `(x, labels, prices)`. The function must:
#
# - make **one update for each batch**, in order;
# - call `model.trunk` **once** for each batch, with its dropout on, and compute both losses from
#   those features;
# - take each loss's gradient for the whole model, **clip each by itself**, and step on their sum;
# - return a list with the sum of each batch's two losses, as a Python float.


# %% tags=["starter"] diagnosis="second-backward"
import torch
from torch.nn.utils import clip_grad_norm_


def train_two_tasks(model, optimizer, batches, max_norm):
    parameters = list(model.parameters())
    losses = []
    for x, labels, prices in batches:
        features = model.trunk(x)
        class_loss = model.class_loss(features, labels)
        price_loss = model.price_loss(features, prices)

        totals = [torch.zeros_like(parameter) for parameter in parameters]
        for loss in (class_loss, price_loss):
            optimizer.zero_grad()
            loss.backward()
            clip_grad_norm_(parameters, max_norm)
            for total, parameter in zip(totals, parameters):
                if parameter.grad is not None:  # the other task's head gets none
                    total += parameter.grad

        for total, parameter in zip(totals, parameters):
            parameter.grad = total
        optimizer.step()
        losses.append(class_loss.item() + price_loss.item())
    return losses


# %% tags=["try-it"]
model, optimizer, batches, max_norm = gradclinic.example("shared_trunk")
train_two_tasks(model, optimizer, batches, max_norm)


# %% tags=["solution"]
import torch
from torch.nn.utils import clip_grad_norm_


def train_two_tasks(model, optimizer, batches, max_norm):
    parameters = list(model.parameters())
    losses = []
    for x, labels, prices in batches:
        features = model.trunk(x)
        class_loss = model.class_loss(features, labels)
        price_loss = model.price_loss(features, prices)

        totals = [torch.zeros_like(parameter) for parameter in parameters]
        for loss in (class_loss, price_loss):
            optimizer.zero_grad()
            # The price loss still needs what the trunk saved, and no step comes in between.
            # Its own backward pass is the last, and may free the graph.
            loss.backward(retain_graph=loss is class_loss)
            clip_grad_norm_(parameters, max_norm)
            for total, parameter in zip(totals, parameters):
                if parameter.grad is not None:  # the other task's head gets none
                    total += parameter.grad

        for total, parameter in zip(totals, parameters):
            parameter.grad = total
        optimizer.step()
        losses.append(class_loss.item() + price_loss.item())
    return losses


# %% autograd_grad_and_clipping_by_hand tags=["right"]
import torch


def train_two_tasks(model, optimizer, batches, max_norm):
    parameters = list(model.parameters())

    def clipped_gradient(loss, keep):
        parts = torch.autograd.grad(loss, parameters, retain_graph=keep, materialize_grads=True)
        length = torch.cat([part.flatten() for part in parts]).norm()
        return [part * (max_norm / length).clamp(max=1) for part in parts]

    losses = []
    for x, labels, prices in batches:
        features = model.trunk(x)
        price_loss = model.price_loss(features, prices)
        for_price = clipped_gradient(price_loss, keep=True)
        class_loss = model.class_loss(features, labels)
        for_class = clipped_gradient(class_loss, keep=False)
        for parameter, one, other in zip(parameters, for_price, for_class):
            parameter.grad = one + other
        optimizer.step()
        losses.append((class_loss + price_loss).item())
    return losses


# %% measure_then_weight_in_a_closure tags=["right"]
from functools import partial

import torch


def train_two_tasks(model, optimizer, batches, max_norm):
    parameters = list(model.parameters())

    def factor(loss):
        parts = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
        return min(1.0, max_norm / torch.nn.utils.get_total_norm(parts).item())

    def closure(x, labels, prices):
        features = model.trunk(x)
        pair = model.class_loss(features, labels), model.price_loss(features, prices)
        optimizer.zero_grad()
        sum(factor(loss) * loss for loss in pair).backward()
        return sum(pair).item()

    return [optimizer.step(partial(closure, *batch)) for batch in batches]


# %% detached_features tags=["wrong"] diagnosis="cut-too-short"
import torch
from torch.nn.utils import clip_grad_norm_


def train_two_tasks(model, optimizer, batches, max_norm):
    parameters = list(model.parameters())
    losses = []
    for x, labels, prices in batches:
        features = model.trunk(x)
        class_loss = model.class_loss(features, labels)
        price_loss = model.price_loss(features.detach(), prices)

        totals = [torch.zeros_like(parameter) for parameter in parameters]
        for loss in (class_loss, price_loss):
            optimizer.zero_grad()
            loss.backward()
            clip_grad_norm_(parameters, max_norm)
            for total, parameter in zip(totals, parameters):
                if parameter.grad is not None:  # the other task's head gets none
                    total += parameter.grad

        for total, parameter in zip(totals, parameters):
            parameter.grad = total
        optimizer.step()
        losses.append(class_loss.item() + price_loss.item())
    return losses


# %% summed_before_clipping tags=["wrong"] diagnosis="wrong-objective"
from torch.nn.utils import clip_grad_norm_


def train_two_tasks(model, optimizer, batches, max_norm):
    losses = []
    for x, labels, prices in batches:
        features = model.trunk(x)
        loss = model.class_loss(features, labels) + model.price_loss(features, prices)
        optimizer.zero_grad()
        loss.backward()
        clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% second_forward_pass tags=["wrong"] diagnosis="repeated-forward"
import torch
from torch.nn.utils import clip_grad_norm_


def train_two_tasks(model, optimizer, batches, max_norm):
    parameters = list(model.parameters())
    losses = []
    for x, labels, prices in batches:
        features = model.trunk(x)
        class_loss = model.class_loss(features, labels)
        price_loss = model.price_loss(model.trunk(x), prices)

        totals = [torch.zeros_like(parameter) for parameter in parameters]
        for loss in (class_loss, price_loss):
            optimizer.zero_grad()
            loss.backward()
            clip_grad_norm_(parameters, max_norm)
            for total, parameter in zip(totals, parameters):
                if parameter.grad is not None:  # the other task's head gets none
                    total += parameter.grad

        for total, parameter in zip(totals, parameters):
            parameter.grad = total
        optimizer.step()
        losses.append(class_loss.item() + price_loss.item())
    return losses


# %% cloned_features tags=["wrong"] diagnosis="second-backward"
import torch
from torch.nn.utils import clip_grad_norm_


def train_two_tasks(model, optimizer, batches, max_norm):
    parameters = list(model.parameters())
    losses = []
    for x, labels, prices in batches:
        features = model.trunk(x)
        class_loss = model.class_loss(features, labels)
        price_loss = model.price_loss(features.clone(), prices)

        totals = [torch.zeros_like(parameter) for parameter in parameters]
        for loss in (class_loss, price_loss):
            optimizer.zero_grad()
            loss.backward()
            clip_grad_norm_(parameters, max_norm)
            for total, parameter in zip(totals, parameters):
                if parameter.grad is not None:  # the other task's head gets none
                    total += parameter.grad

        for total, parameter in zip(totals, parameters):
            parameter.grad = total
        optimizer.step()
        losses.append(class_loss.item() + price_loss.item())
    return losses


# %% clipped_on_top_of_each_other tags=["wrong"] diagnosis="mixed-losses"
from torch.nn.utils import clip_grad_norm_


def train_two_tasks(model, optimizer, batches, max_norm):
    losses = []
    for x, labels, prices in batches:
        features = model.trunk(x)
        pair = model.class_loss(features, labels), model.price_loss(features, prices)
        optimizer.zero_grad()
        for loss in pair:
            loss.backward(retain_graph=True)
            clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        losses.append(sum(pair).item())
    return losses
