"""Broken programs that write in place, with an error and without."""

import numpy as np
import torch
import torch.nn.functional as F
from diagnosis.programs.kit import batches, fault, mlp, mse, sgd, update
from torch import nn


@fault("inplace-write", "probabilities")
def softmax_masked_in_place():
    probabilities = mlp(4, 3)(torch.randn(6, 4)).softmax(1)  # saved
    probabilities[:, 0] = 0  # culprit
    probabilities.sum().backward()


@fault("inplace-write", "vectors")
def normalised_in_place():
    vectors = mlp(4, 3)(torch.randn(6, 4))
    norms = vectors.norm(dim=1, keepdim=True)  # saved
    vectors /= norms  # culprit
    vectors.sum().backward()


@fault("inplace-write", "buffer")
def input_buffer_reused():
    model, buffer, total = mlp(), torch.empty(6, 4), 0
    for x, y in batches(3):
        buffer.copy_(x)  # culprit
        total = total + mse(model(buffer), y)  # saved
    total.backward()


@fault("inplace-write", "visited")
def mask_updated_while_decoding():
    scores, visited, total = torch.randn(5, requires_grad=True), torch.zeros(5, dtype=torch.bool), 0
    for city in range(3):
        total = total + scores.masked_fill(visited, -1e9).log_softmax(0)[city]  # saved
        visited[city] = True  # culprit
    total.backward()


@fault("inplace-write", "labels")
def labels_refilled_before_backward():
    disc, labels = mlp(), torch.ones(6, 1)
    real = F.binary_cross_entropy_with_logits(disc(torch.randn(6, 4)), labels)  # saved
    labels.fill_(0)  # culprit
    (real + F.binary_cross_entropy_with_logits(disc(torch.randn(6, 4)), labels)).backward()


@fault("inplace-write", "scratch")
def out_argument_overwrites_an_input():
    weight, scratch = torch.randn(4, requires_grad=True), torch.randn(4)
    loss = (weight * scratch).sum()  # saved
    torch.add(torch.ones(4), 1, out=scratch)  # culprit
    loss.backward()


@fault("inplace-write", "hidden")
def relu_in_place_on_a_view_and_then_a_residual():
    x = torch.randn(2, 3, 4)
    hidden = F.relu(nn.Linear(4, 4)(x), inplace=True)  # saved
    hidden += x  # culprit
    hidden.sum().backward()


@fault("inplace-write")
def one_column_times_another():
    boxes = mlp(4, 2)(torch.randn(6, 4))
    boxes[:, 0] *= boxes[:, 1]  # saved, culprit
    boxes.sum().backward()


@fault("inplace-write", "gate")
def write_through_detach():
    gate = mlp()(torch.randn(6, 4)).sigmoid()  # saved
    gate.detach().clamp_(0.1, 0.9)  # culprit
    gate.sum().backward()


@fault("inplace-write", "gate")
def shape_changed_in_place():
    gate = mlp()(torch.randn(6, 4)).sigmoid()  # saved
    gate.squeeze_(1)  # culprit
    gate.sum().backward()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


@fault("inplace-write", "hidden")
def input_of_a_custom_function():
    hidden = mlp()(torch.randn(6, 4))
    cubed = Cube.apply(hidden)  # saved
    hidden.add_(1)  # culprit
    cubed.sum().backward()


@fault("inplace-write", "layer.scale")
def buffer_updated_by_a_second_forward():
    class Scaled(nn.Linear):
        def forward(self, x):
            self.scale.mul_(0.9)  # culprit
            return super().forward(x) * self.scale  # saved

    layer = Scaled(4, 1)
    layer.register_buffer("scale", torch.ones(1))
    (layer(torch.randn(6, 4)) + layer(torch.randn(6, 4))).sum().backward()


@fault("leaf-or-view", "weight")
def update_without_no_grad():
    weight = torch.randn(4, requires_grad=True)
    weight.square().sum().backward()
    weight -= 0.1 * weight.grad  # culprit


@fault("leaf-or-view", "model.0.weight")
def clipping_without_no_grad():
    model = mlp()
    for p in model.parameters():
        p.clamp_(-0.01, 0.01)  # culprit


@fault("leaf-or-view", "query")
def chunk_scaled_in_place():
    query, key = mlp(4, 6)(torch.randn(6, 4)).chunk(2, dim=1)  # saved
    query *= 0.5  # culprit
    return query @ key.T


@fault("leaf-or-view", "first")
def base_written_after_unbind():
    rows = mlp(4, 3)(torch.randn(2, 4))
    first, _ = rows.unbind()  # saved
    rows.mul_(2)  # culprit
    return first.sum()


@fault("leaf-or-view", "corner")
def view_taken_under_no_grad():
    hidden = mlp(4, 3)(torch.randn(2, 4))
    with torch.no_grad():
        corner = hidden[0]  # saved
    corner.add_(1)  # culprit


@fault("leaf-or-view", "image")
def relu_in_place_on_the_optimized_input():
    image = torch.randn(6, 4, requires_grad=True)
    nn.Sequential(nn.ReLU(inplace=True), mlp())(image)  # culprit


@fault("leaf-or-view", "total")
def accumulator_that_requires_grad():
    total = torch.zeros(1, requires_grad=True)
    total += mlp()(torch.randn(4))  # culprit


@fault("leaf-or-view", "cache")
def inference_tensor_updated_later():
    with torch.inference_mode():
        cache = torch.zeros(3)
    cache.add_(1)  # culprit


@fault("leaf-or-view", "rows")
def expanded_view_written_to():
    rows = mlp()(torch.randn(4)).expand(3, 1)
    rows += torch.randn(3, 1)  # culprit


@fault("leaf-or-view", "last")
def view_detached_in_place():
    last = mlp()(torch.randn(6, 4))[-1]
    last.detach_()  # culprit


@fault("silent-mutation", "critic.2.weight", raises=False)
def fused_optimizer_steps_too_early():
    actor, critic = mlp(4, 4), mlp()
    actor_opt, critic_opt = sgd(actor), torch.optim.Adam(critic.parameters(), fused=True)
    for x, y in batches():
        actor_loss = -critic(actor(x)).mean()  # saved
        update(critic_opt, mse(critic(x), y))  # culprit
        update(actor_opt, actor_loss)


@fault("silent-mutation", "critic.2.weight", raises=False)
def weights_clipped_before_backward():
    critic = mlp()
    optimizer = sgd(critic)
    for x, y in batches():
        loss = mse(critic(x), y)  # saved
        for p in critic.parameters():
            p.data.clamp_(-0.01, 0.01)  # culprit
        update(optimizer, loss)


@fault("silent-mutation", "observation", raises=False)
def numpy_observation_reused():
    model, observation = mlp(), np.zeros(4, dtype=np.float32)
    optimizer = sgd(model)
    for _ in range(3):
        values = []
        for _ in range(4):
            values.append(model(torch.from_numpy(observation)))  # saved
            observation += 0.25  # culprit
        update(optimizer, torch.stack(values).square().sum())


@fault("silent-mutation", "probabilities", raises=False)
def activations_rescaled_for_a_plot():
    probabilities = mlp(4, 3)(torch.randn(6, 4)).softmax(1)  # saved
    picture = probabilities.detach().numpy()
    picture /= picture.max()  # culprit
    probabilities[:, 0].sum().backward()


@fault("silent-mutation", "observation", raises=False)
def numpy_write_that_starts_late():
    model, observation = mlp(), np.zeros(4, dtype=np.float32)
    optimizer = sgd(model)
    for episode in range(3):
        value = model(torch.as_tensor(observation))  # saved
        for _ in range(4000 * (episode == 0)):
            pass
        observation[0] += episode  # culprit
        update(optimizer, value.square().sum())


@fault("silent-mutation", "scale", raises=False)
def data_replaced_before_backward():
    scale, x = nn.Parameter(torch.randn(4)), torch.randn(4, requires_grad=True)
    loss = (scale * x).sum()  # saved
    scale.data = scale.data.sign()  # culprit
    loss.backward()


@fault("silent-mutation", "gate", raises=False)
def slice_of_data_overwritten():
    gate = mlp(4, 3)(torch.randn(6, 4)).sigmoid()  # saved
    gate.data[:, 0] = 1  # culprit
    gate.sum().backward()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.x * gradient


@fault("silent-mutation", "hidden", raises=False)
def tensor_kept_as_an_attribute_of_ctx():
    hidden = mlp()(torch.randn(6, 4))
    squared = Square.apply(hidden)  # saved
    hidden.relu_().add_(1)  # culprit
    squared.sum().backward()
