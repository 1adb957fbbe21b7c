"""Small, whole versions of well-known training programs. Each returns what it computed."""

import copy

import torch
import torch.nn.functional as F
from diagnosis.programs.kit import batches, correct, mlp, mse, sgd, update
from torch import nn
from torch.distributions import Categorical, Normal
from torch.utils.data import DataLoader, TensorDataset


@correct
def classifier_with_loader_workers():
    model = nn.Sequential(
        nn.Conv2d(1, 2, 3),
        nn.BatchNorm2d(2),
        nn.ReLU(True),
        nn.Dropout(),
        nn.Flatten(),
        nn.Linear(8, 3),
    )
    data = TensorDataset(torch.randn(32, 1, 4, 4), torch.randint(3, (32,)))
    optimizer = torch.optim.Adadelta(model.parameters())
    for images, labels in DataLoader(data, batch_size=4, shuffle=True, num_workers=1):
        update(optimizer, F.cross_entropy(model(images), labels))
    return model


@correct
def dcgan():
    gen = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(True), nn.Linear(4, 4))
    disc = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.2, True), nn.Linear(4, 1), nn.Sigmoid())
    gen_opt, disc_opt = torch.optim.Adam(gen.parameters()), torch.optim.Adam(disc.parameters())
    for real, _ in batches():
        disc.zero_grad()
        label = torch.ones(6, 1)
        F.binary_cross_entropy(disc(real), label).backward()
        fake = gen(torch.randn(6, 4))
        F.binary_cross_entropy(disc(fake.detach()), label.fill_(0)).backward()
        disc_opt.step()
        gen.zero_grad()
        F.binary_cross_entropy(disc(fake), label.fill_(1)).backward()
        gen_opt.step()
        gen(real).detach()
    return gen, disc


@correct
def wgan_with_gradient_penalty():
    gen, critic = mlp(4, 4), mlp()
    gen_opt, critic_opt = sgd(gen), sgd(critic)
    for index, (real, _) in enumerate(batches(20)):
        fake = gen(torch.randn(6, 4))
        between = torch.lerp(real, fake.data, torch.rand(6, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        update(critic_opt, (critic(fake) - critic(real)).mean() + penalty)
        gen_opt.zero_grad()
        if index % 5 == 4:
            update(gen_opt, -critic(gen(torch.randn(6, 4))).mean())
    return gen, critic


@correct
def variational_autoencoder():
    encoder, decoder = mlp(4, 4), mlp(2, 4)
    optimizer, total = sgd(encoder, decoder), 0.0
    for x, _ in batches():
        mean, log_variance = encoder(x).chunk(2, 1)
        code = mean + torch.randn_like(mean) * log_variance.mul(0.5).exp_()
        loss = mse(decoder(code), x) - (1 + log_variance - mean**2 - log_variance.exp()).mean()
        update(optimizer, loss)
        total += loss.item()
    return decoder, total


@correct
def language_model_with_tied_weights():
    embed, lstm, decode = nn.Embedding(7, 4), nn.LSTM(4, 4, 2, dropout=0.2), nn.Linear(4, 7)
    decode.weight = embed.weight
    model, state = nn.ModuleList([embed, lstm, decode]), None
    for words in torch.randint(7, (8, 5, 2)):
        model.zero_grad()
        output, state = lstm(embed(words[:-1]), state)
        state = tuple(part.detach() for part in state)
        F.cross_entropy(decode(output).flatten(0, 1), words[1:].flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        for p in model.parameters():
            p.data.add_(p.grad, alpha=-1)
    return model


@correct
def transformer_with_a_fused_optimizer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = nn.Sequential(nn.Embedding(7, 4), nn.TransformerEncoder(layer, 2), nn.Linear(4, 7))
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 8)
    for words in torch.randint(7, (8, 2, 5)):
        update(optimizer, F.cross_entropy(model(words).flatten(0, 1), words.flatten()))
        scheduler.step()
    return model


@correct
def actor_critic_whose_episodes_grow():
    model, saved = mlp(4, 3), []
    optimizer = torch.optim.Adam(model.parameters())
    for episode in range(8):
        for _ in range(3 + 2 * episode):
            output = model(torch.from_numpy(torch.randn(4).numpy().copy()))
            choice = Categorical(logits=output[:2])
            saved.append((choice.log_prob(choice.sample()), output[2]))
        losses = [-log_prob * (1 - value.item()) + (1 - value) ** 2 for log_prob, value in saved]
        update(optimizer, torch.stack(losses).sum())
        del saved[:]
    return model


@correct
def proximal_policy_optimization():
    actor, critic, log_std = mlp(), mlp(), nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters(), log_std])
    states, actions, old = torch.zeros(12, 4), torch.zeros(12, 1), torch.zeros(12, 1)
    for _ in range(3):
        for step in range(12):
            states[step] = torch.randn(4)
            with torch.no_grad():
                policy = Normal(actor(states[step]), log_std.exp())
                actions[step] = policy.sample()
                old[step] = policy.log_prob(actions[step])
        for rows in torch.randperm(12).chunk(3):
            new = Normal(actor(states[rows]), log_std.exp()).log_prob(actions[rows])
            gain = (new - old[rows]).exp().clamp(0.8, 1.2) * actions[rows]
            update(optimizer, mse(critic(states[rows]), actions[rows]) - gain.mean())
    return actor, critic


@correct
def soft_actor_critic_with_a_delayed_actor():
    actor, critic, target = mlp(4, 4), mlp(), mlp()
    target.load_state_dict(critic.state_dict())
    log_alpha = torch.zeros(1, requires_grad=True)
    actor_opt, critic_opt, alpha_opt = sgd(actor), sgd(critic), torch.optim.Adam([log_alpha])
    for index, (x, reward) in enumerate(batches(14)):
        with torch.no_grad():
            goal = reward + 0.9 * target(actor(x))
        update(critic_opt, mse(critic(x), goal))
        if index >= 4 and index % 2 == 0:
            policy = Normal(actor(x), 1.0)
            action = policy.rsample()
            log_prob = policy.log_prob(action).sum(1, keepdim=True)
            alpha = log_alpha.exp()
            update(alpha_opt, -(log_alpha * (log_prob + 1).detach()).mean())
            update(actor_opt, (alpha * log_prob - critic(action)).mean())
        for slow, fast in zip(target.parameters(), critic.parameters(), strict=True):
            slow.data.copy_(0.1 * fast.data + 0.9 * slow.data)
    return actor, critic, log_alpha


@correct
def dqn_whose_target_collects_spare_gradients():
    online = mlp(4, 2)
    optimizer, target = sgd(online), copy.deepcopy(online)
    for x, reward in batches():
        update(optimizer, mse(online(x)[:, :1], reward + target(x).amax(1, keepdim=True)))
    return online


@correct
def model_agnostic_meta_learning():
    model = mlp()
    optimizer = sgd(model)

    def adapted_loss(x, y, steps, second_order):
        fast = dict(model.named_parameters())
        for _ in range(steps):
            loss = mse(torch.func.functional_call(model, fast, x), y)
            slopes = torch.autograd.grad(loss, list(fast.values()), create_graph=second_order)
            fast = {k: w - 0.1 * g for (k, w), g in zip(fast.items(), slopes, strict=True)}
        return mse(torch.func.functional_call(model, fast, x), y)

    for index in range(6):
        update(optimizer, sum(adapted_loss(x, y, 3, index % 2 == 0) for x, y in batches(3)))
    return model, [adapted_loss(x, y, 12, False).item() for x, y in batches(2)]


@correct
def meta_learning_with_one_backward_pass_a_task():
    model = mlp()
    optimizer = sgd(model)
    for second_order in (True, False):
        optimizer.zero_grad()
        for x, y in batches(5):
            fast = dict(model.named_parameters())
            for _ in range(6):
                loss = mse(torch.func.functional_call(model, fast, x), y)
                slopes = torch.autograd.grad(loss, list(fast.values()), create_graph=second_order)
                fast = {k: w - 0.1 * g for (k, w), g in zip(fast.items(), slopes, strict=True)}
            mse(torch.func.functional_call(model, fast, x), y).backward()
        optimizer.step()
    return model


@correct
def reptile():
    model = mlp()
    for _ in range(5):
        learner = copy.deepcopy(model)
        optimizer = sgd(learner)
        for x, y in batches(3):
            update(optimizer, mse(learner(x), y))
        for slow, fast in zip(model.parameters(), learner.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.5)
    return model


@correct
def master_weights_in_another_precision():
    model = mlp().bfloat16()
    masters = [p.detach().float().requires_grad_() for p in model.parameters()]
    optimizer = torch.optim.Adam(masters)
    for x, y in batches():
        model.zero_grad()
        mse(model(x.bfloat16()).float(), y).backward()
        for master, p in zip(masters, model.parameters(), strict=True):
            master.grad = p.grad.float()
        optimizer.step()
        for master, p in zip(masters, model.parameters(), strict=True):
            p.data.copy_(master)
    return model


@correct
def sharpness_aware_minimization():
    class Sharp(torch.optim.SGD):
        def step(self, closure):
            parameters = self.param_groups[0]["params"]
            nudges = [0.05 * p.grad for p in parameters]
            with torch.no_grad():
                torch._foreach_add_(parameters, nudges)
            self.zero_grad()
            closure()
            with torch.no_grad():
                torch._foreach_sub_(parameters, nudges)
            super().step()
            self.zero_grad()

    model = mlp()
    sgd(model)
    optimizer = Sharp(model.parameters(), lr=0.1)
    for x, y in batches():

        def closure(x=x, y=y):
            mse(model(x), y).backward()

        closure()
        optimizer.step(closure)
    return model


@correct
def elastic_weight_consolidation():
    model = mlp()
    optimizer = sgd(model)
    fisher = [torch.zeros_like(p) for p in model.parameters()]
    for x, y in batches():
        optimizer.zero_grad()
        mse(model(x), y).backward()
        for total, p in zip(fisher, model.parameters(), strict=True):
            total += p.grad**2
    for x, y in batches():
        penalty = sum((f * p**2).sum() for f, p in zip(fisher, model.parameters(), strict=True))
        update(optimizer, mse(model(x), y) + penalty)
    return model
