# %% [markdown] tags=["statement"]
# > I run my model on all the batches, and then train on the outputs one by one. The first update
# > works. The second says that a variable *has been modified by an inplace operation*, but there
# > is no in-place operation anywhere in my code.
#
# Repair `train_per_batch(model, optimizer, loss_fn, batches)`. `batches` is a list of `(x, y)`
# pairs. The function must:
#
# - make **one update for each batch**, in order;
# - use for each update the gradient of `loss_fn(model(x), y)` on that batch alone, at the weights
#   that the model has at that moment;
# - return a list with each batch's loss, from just before its update, as a Python float.


# %% tags=["starter"] diagnosis="stale-graph"
def train_per_batch(model, optimizer, loss_fn, batches):
    outputs = [model(x) for x, _ in batches]
    losses = []
    for output, (_, y) in zip(outputs, batches):
        loss = loss_fn(output, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% tags=["try-it"]
model, optimizer, loss_fn, batches = gradclinic.example("stored_outputs")
train_per_batch(model, optimizer, loss_fn, batches)


# %% tags=["solution"]
def train_per_batch(model, optimizer, loss_fn, batches):
    losses = []
    for x, y in batches:
        # The forward pass runs after the previous step, so the weights that it saves are still
        # unchanged when the backward pass reads them.
        loss = loss_fn(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% autograd_grad tags=["right"]
import torch


def train_per_batch(model, optimizer, loss_fn, batches):
    losses = torch.zeros(len(batches))
    parameters = list(model.parameters())
    for index, (x, y) in enumerate(batches):
        loss = loss_fn(model(x), y)
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters)):
            parameter.grad = gradient
        optimizer.step()
        losses[index] = loss.detach()
    return losses.tolist()


# %% closure tags=["right"]
def train_per_batch(model, optimizer, loss_fn, batches):
    def update(x, y):
        def closure():
            optimizer.zero_grad()
            loss = loss_fn(model(x), y)
            loss.backward()
            return loss

        return optimizer.step(closure).item()

    return [update(x, y) for x, y in batches]


# %% lazy_outputs_and_zero_grad_last tags=["right"]
def train_per_batch(model, optimizer, loss_fn, batches):
    outputs = (model(x) for x, _ in batches)
    losses = []
    for output, (_, y) in zip(outputs, batches):
        loss = loss_fn(output, y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        losses.append(loss.item())
    return losses


# %% retain_graph tags=["wrong"] diagnosis="stale-graph"
def train_per_batch(model, optimizer, loss_fn, batches):
    losses = [loss_fn(model(x), y) for x, y in batches]
    for loss in losses:
        optimizer.zero_grad()
        loss.backward(retain_graph=True)
        optimizer.step()
    return [loss.item() for loss in losses]


# %% update_through_data tags=["wrong"] diagnosis="bypassed-optimizer"
def train_per_batch(model, optimizer, loss_fn, batches):
    losses = [loss_fn(model(x), y) for x, y in batches]
    for loss in losses:
        optimizer.zero_grad()
        loss.backward()
        for parameter in model.parameters():
            parameter.data -= optimizer.param_groups[0]["lr"] * parameter.grad
    return [loss.item() for loss in losses]


# %% fused_step tags=["wrong"] diagnosis="mixed-weights"
def train_per_batch(model, optimizer, loss_fn, batches):
    optimizer.param_groups[0]["fused"] = True
    losses = [loss_fn(model(x), y) for x, y in batches]
    for loss in losses:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return [loss.item() for loss in losses]


# %% rewrapped_loss tags=["wrong"] diagnosis="no-gradient"
import torch


def train_per_batch(model, optimizer, loss_fn, batches):
    losses = [loss_fn(model(x), y).item() for x, y in batches]
    for loss in losses:
        optimizer.zero_grad()
        torch.tensor(loss, requires_grad=True).backward()
        optimizer.step()
    return losses


# %% old_gradients_applied_later tags=["wrong"] diagnosis="old-weights"
import torch


def train_per_batch(model, optimizer, loss_fn, batches):
    parameters = list(model.parameters())
    losses = [loss_fn(model(x), y) for x, y in batches]
    for gradients in [torch.autograd.grad(loss, parameters) for loss in losses]:
        for parameter, gradient in zip(parameters, gradients):
            parameter.grad = gradient
        optimizer.step()
    return [loss.item() for loss in losses]


# %% one_step_for_all tags=["wrong"] diagnosis="update-count"
def train_per_batch(model, optimizer, loss_fn, batches):
    losses = [loss_fn(model(x), y) for x, y in batches]
    optimizer.zero_grad()
    sum(losses).backward()
    optimizer.step()
    return [loss.item() for loss in losses]


# %% never_zeroed tags=["wrong"] diagnosis="leftover-gradient"
def train_per_batch(model, optimizer, loss_fn, batches):
    losses = []
    for x, y in batches:
        loss = loss_fn(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
