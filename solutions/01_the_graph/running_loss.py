# %% [markdown] tags=["statement"]
# > My model trains well and the loss that I log is right. But the process takes more memory with
# > every batch, and on a long epoch it is killed. All my batches are the same size.
#
# The leak is too small to see in a dozen batches, so this model measures it for you. During each
# forward pass, it counts the graphs of earlier passes that are still alive. The cell below your
# function prints the counts.
#
# Repair `train_epoch(model, optimizer, loss_fn, batches)`. `batches` is a list of `(x, y)` pairs.
# The function must:
#
# - make one update for each batch, in order, with the true gradient of `loss_fn(model(x), y)`;
# - **let old graphs go**: at most three earlier ones may be alive during any forward pass. (Expect
#   one. The variable `loss` holds the last graph until it is assigned again.)
# - return the mean of the batches' losses, each from just before its update, as one Python float.


# %% tags=["starter"] diagnosis="graph-leak"
def train_epoch(model, optimizer, loss_fn, batches):
    total = 0.0
    for x, y in batches:
        loss = loss_fn(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss
    return (total / len(batches)).item()


# %% tags=["try-it"]
model, optimizer, loss_fn, batches = gradclinic.example("running_loss")
print("mean loss:", train_epoch(model, optimizer, loss_fn, batches))
print("earlier graphs alive:", [reading.graphs_alive for reading in model.readings])


# %% tags=["solution"]
def train_epoch(model, optimizer, loss_fn, batches):
    total = 0.0
    for x, y in batches:
        loss = loss_fn(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        # A float has no history, so nothing leads to this graph once `loss` is assigned again.
        total += loss.item()
    return total / len(batches)


# %% detach tags=["right"]
def train_epoch(model, optimizer, loss_fn, batches):
    total = 0.0
    for x, y in batches:
        loss = loss_fn(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.detach()
    return (total / len(batches)).item()


# %% closure_and_no_grad tags=["right"]
import torch


def train_epoch(model, optimizer, loss_fn, batches):
    total = torch.zeros(())
    for x, y in batches:

        def closure(x=x, y=y):
            optimizer.zero_grad()
            loss = loss_fn(model(x), y)
            loss.backward()
            return loss

        loss = optimizer.step(closure)
        with torch.no_grad():
            total += loss
    return total.item() / len(batches)


# %% record_that_only_the_collector_frees tags=["right"]
def train_epoch(model, optimizer, loss_fn, batches):
    total = 0.0
    for x, y in batches:
        loss = loss_fn(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        record = {"loss": loss}
        record["itself"] = record
        total += record["loss"].item()
    return total / len(batches)


# %% clone tags=["wrong"] diagnosis="graph-leak"
def train_epoch(model, optimizer, loss_fn, batches):
    total = 0.0
    for x, y in batches:
        loss = loss_fn(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.clone()
    return (total / len(batches)).item()


# %% list_of_losses tags=["wrong"] diagnosis="graph-leak"
import torch


def train_epoch(model, optimizer, loss_fn, batches):
    losses = []
    for x, y in batches:
        loss = loss_fn(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss)
    return torch.stack(losses).detach().mean().item()


# %% detached_before_backward tags=["wrong"] diagnosis="no-gradient"
def train_epoch(model, optimizer, loss_fn, batches):
    total = 0.0
    for x, y in batches:
        loss = loss_fn(model(x), y).detach()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss
    return (total / len(batches)).item()


# %% detached_and_switched_on_again tags=["wrong"] diagnosis="no-gradient"
def train_epoch(model, optimizer, loss_fn, batches):
    total = 0.0
    for x, y in batches:
        loss = loss_fn(model(x), y).detach().requires_grad_()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss
    return (total / len(batches)).item()


# %% only_the_last_loss tags=["wrong"] diagnosis="return-value"
def train_epoch(model, optimizer, loss_fn, batches):
    for x, y in batches:
        loss = loss_fn(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


# %% returns_a_tensor tags=["wrong"] diagnosis="return-type"
def train_epoch(model, optimizer, loss_fn, batches):
    total = 0.0
    for x, y in batches:
        loss = loss_fn(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.detach()
    return total / len(batches)


# %% evidence_removed tags=["wrong"] diagnosis="uncheckable"
def train_epoch(model, optimizer, loss_fn, batches):
    total = 0.0
    for x, y in batches:
        loss = loss_fn(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss
        model.readings.clear()
    return (total / len(batches)).item()
