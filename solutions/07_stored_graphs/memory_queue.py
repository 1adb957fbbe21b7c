# %% [markdown] tags=["statement"]
# > I keep a queue of negatives for contrastive learning. I was careful: the keys are computed under
# > `no_grad`, so nothing in the queue has a graph. Still the first backward pass says that a
# > variable *has been modified by an inplace operation*.
#
# **Contrastive learning** encodes two noisy views of each item, one as a **query** and one as a
# **key**. The loss draws each query towards its own key, and pushes it away from **negatives**, the
# keys of other items. To have many negatives cheaply, the loop keeps the keys of recent batches in
# a queue of fixed length.
#
# Repair `train_contrastive(encoder, optimizer, loss_fn, queue, batches)`. `batches` is a list of
# `(first_view, second_view)`. `queue` is a tensor with one key in each row, the oldest first, and
# its length is a multiple of the batch size. The function must:
#
# - make **one update for each batch**, in order, on `loss_fn(queries, keys, queue)`, with the queue
#   as the **earlier** batches left it;
# - let the gradient flow through the queries only;
# - replace the oldest keys in the queue by the keys that this loss used. You may write into `queue`
#   or make new tensors, and the order of the rows does not matter to the loss;
# - return a list with each batch's loss, from just before its update, as a Python float.


# %% tags=["starter"] diagnosis="inplace-write"
import torch


def train_contrastive(encoder, optimizer, loss_fn, queue, batches):
    oldest = 0
    losses = []
    for first_view, second_view in batches:
        queries = encoder(first_view)
        with torch.no_grad():
            keys = encoder(second_view)
        loss = loss_fn(queries, keys, queue)

        queue[oldest : oldest + len(keys)] = keys
        oldest = (oldest + len(keys)) % len(queue)

        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% tags=["try-it"]
encoder, optimizer, loss_fn, queue, batches = gradclinic.example("memory_queue")
train_contrastive(encoder, optimizer, loss_fn, queue, batches)


# %% tags=["solution"]
import torch


def train_contrastive(encoder, optimizer, loss_fn, queue, batches):
    oldest = 0
    losses = []
    for first_view, second_view in batches:
        queries = encoder(first_view)
        with torch.no_grad():
            keys = encoder(second_view)
        loss = loss_fn(queries, keys, queue)

        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

        # The loss saved the queue for the queries' gradient. Its backward pass is over, so
        # nothing needs the old rows any more.
        queue[oldest : oldest + len(keys)] = keys
        oldest = (oldest + len(keys)) % len(queue)
    return losses


# %% snapshot tags=["right"]
import torch


def train_contrastive(encoder, optimizer, loss_fn, queue, batches):
    oldest = 0
    losses = []
    for first_view, second_view in batches:
        queries = encoder(first_view)
        with torch.no_grad():
            keys = encoder(second_view)
        loss = loss_fn(queries, keys, queue.clone())

        queue[oldest : oldest + len(keys)] = keys
        oldest = (oldest + len(keys)) % len(queue)

        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% a_new_queue_each_time tags=["right"]
import torch


def train_contrastive(encoder, optimizer, loss_fn, queue, batches):
    losses = []
    for first_view, second_view in batches:
        queries = encoder(first_view)
        with torch.no_grad():
            keys = encoder(second_view)
        loss = loss_fn(queries, keys, queue)

        queue = torch.cat([queue[len(keys) :], keys])

        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% written_under_no_grad tags=["wrong"] diagnosis="inplace-write"
import torch


def train_contrastive(encoder, optimizer, loss_fn, queue, batches):
    oldest = 0
    losses = []
    for first_view, second_view in batches:
        queries = encoder(first_view)
        with torch.no_grad():
            keys = encoder(second_view)
        loss = loss_fn(queries, keys, queue)

        with torch.no_grad():
            queue[oldest : oldest + len(keys)] = keys
        oldest = (oldest + len(keys)) % len(queue)

        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% detached_queue tags=["wrong"] diagnosis="inplace-write"
import torch


def train_contrastive(encoder, optimizer, loss_fn, queue, batches):
    oldest = 0
    losses = []
    for first_view, second_view in batches:
        queries = encoder(first_view)
        with torch.no_grad():
            keys = encoder(second_view)
        loss = loss_fn(queries, keys, queue.detach())

        queue.detach()[oldest : oldest + len(keys)] = keys
        oldest = (oldest + len(keys)) % len(queue)

        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% written_through_data tags=["wrong"] diagnosis="silent-mutation"
import torch


def train_contrastive(encoder, optimizer, loss_fn, queue, batches):
    oldest = 0
    losses = []
    for first_view, second_view in batches:
        queries = encoder(first_view)
        with torch.no_grad():
            keys = encoder(second_view)
        loss = loss_fn(queries, keys, queue)

        queue.data[oldest : oldest + len(keys)] = keys
        oldest = (oldest + len(keys)) % len(queue)

        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% written_before_the_loss tags=["wrong"] diagnosis="wrong-schedule"
import torch


def train_contrastive(encoder, optimizer, loss_fn, queue, batches):
    oldest = 0
    losses = []
    for first_view, second_view in batches:
        queries = encoder(first_view)
        with torch.no_grad():
            keys = encoder(second_view)
        queue[oldest : oldest + len(keys)] = keys
        oldest = (oldest + len(keys)) % len(queue)
        loss = loss_fn(queries, keys, queue)

        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% written_into_a_copy tags=["wrong"] diagnosis="stale-value"
import torch


def train_contrastive(encoder, optimizer, loss_fn, queue, batches):
    oldest = 0
    losses = []
    for first_view, second_view in batches:
        queries = encoder(first_view)
        with torch.no_grad():
            keys = encoder(second_view)
        loss = loss_fn(queries, keys, queue)

        queue.clone()[oldest : oldest + len(keys)] = keys
        oldest = (oldest + len(keys)) % len(queue)

        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% keys_from_after_the_step tags=["wrong"] diagnosis="wrong-state"
import torch


def train_contrastive(encoder, optimizer, loss_fn, queue, batches):
    oldest = 0
    losses = []
    for first_view, second_view in batches:
        queries = encoder(first_view)
        with torch.no_grad():
            keys = encoder(second_view)
        loss = loss_fn(queries, keys, queue)

        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        queue[oldest : oldest + len(keys)] = encoder(second_view).detach()
        oldest = (oldest + len(keys)) % len(queue)
    return losses


# %% nothing_leaves_the_queue tags=["wrong"] diagnosis="wrong-state"
import torch


def train_contrastive(encoder, optimizer, loss_fn, queue, batches):
    losses = []
    for first_view, second_view in batches:
        keys = encoder(second_view).detach()
        loss = loss_fn(encoder(first_view), keys, queue)
        queue = torch.cat([queue, keys])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
