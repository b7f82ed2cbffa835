"""One training step of convolutional networks, in brainlearn and in torch and JAX by hand.

    python benchmarks/convolutions.py [NETWORK ...]

Every layer is a convolution into LIF cells. In a step, v = BETA*v + input; a cell fires above 1 and
is set to 0, with no gradient through the reset. A dense layer reads the last one's mean rate. The
step is the forward pass, the loss, the backward pass and Adam, in float32, from the same weights.
"""

import argparse
import importlib.util
import math
import os
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from harness import contender, race

BETA, STEEPNESS, CLASSES = math.exp(-1 / 20), 10, 10
LEARNING_RATE = 1e-6  # so that the rates stay as they are


class Layer(NamedTuple):
    filters: int
    size: int
    stride: int
    padding: int
    spread: float  # the standard deviation of its weights


@dataclass(frozen=True)
class Network:
    shape: tuple[int, int, int] = (2, 34, 34)
    layers: tuple[Layer, ...] = (Layer(16, 5, 2, 1, 0.25), Layer(32, 3, 2, 1, 0.2))
    batch: int = 32
    steps: int = 100
    density: float = 0.03

    @property
    def shapes(self):
        """Of the input, and of each layer's cells."""
        shapes = [self.shape]
        for filters, size, stride, padding, _ in self.layers:
            sides = ((side + 2 * padding - size) // stride + 1 for side in shapes[-1][1:])
            shapes.append((filters, *sides))
        return shapes


NETWORKS = {
    "camera": Network(),
    "small batch": Network(batch=4),
    "busy": Network(density=0.12),
    "narrow": Network(layers=(Layer(6, 5, 2, 1, 0.25), Layer(12, 3, 2, 1, 0.3))),
    "wide": Network(layers=(Layer(48, 5, 2, 1, 0.25), Layer(64, 3, 2, 1, 0.12)), batch=16),
    "stride 1": Network(
        (1, 28, 28), (Layer(16, 3, 1, 1, 0.4), Layer(32, 3, 1, 1, 0.15)), batch=8, steps=50
    ),
    "deep": Network(
        (2, 128, 128),
        (Layer(16, 5, 2, 2, 0.25), Layer(32, 3, 2, 1, 0.2), Layer(64, 3, 2, 1, 0.12)),
        batch=4,
        steps=50,
    ),
}


def problem(c):
    """Spikes as (batch, steps, channels, height, width), labels, and torch's weights."""
    rng = np.random.default_rng(0)
    spikes = (rng.random((c.batch, c.steps, *c.shape), np.float32) < c.density).astype(np.float32)
    weights = [
        rng.normal(0, layer.spread, (layer.filters, shape[0], layer.size, layer.size))
        for layer, shape in zip(c.layers, c.shapes, strict=False)
    ]
    weights.append(rng.normal(0, 0.1, (CLASSES, math.prod(c.shapes[-1]))))
    return spikes, rng.integers(0, CLASSES, c.batch), [each.astype(np.float32) for each in weights]


def torch_training(parameters, logits, labels):
    """A step gives the loss, and the size of the first kernel's gradient."""
    import torch

    adam, labels = torch.optim.Adam(parameters, LEARNING_RATE), torch.tensor(labels)

    def step():
        adam.zero_grad()
        loss = torch.nn.functional.cross_entropy(logits(), labels)
        loss.backward()
        adam.step()
        return loss.item(), parameters[0].grad.norm().item()

    return step


def brainlearn_step(c):
    import brian2 as b2
    import torch

    import brainlearn as bl

    spikes, labels, weights = problem(c)
    b2.prefs.codegen.target, b2.defaultclock.dt = "numpy", b2.ms
    groups, links = [b2.SpikeGeneratorGroup(math.prod(c.shape), [], [] * b2.ms)], []
    for place, (layer, kernel) in enumerate(zip(c.layers, weights, strict=False)):
        cells = b2.NeuronGroup(
            math.prod(c.shapes[place + 1]),
            "dv/dt = -v/(20*ms) : 1",
            "exact",
            threshold="v > 1",
            reset="v = 0",
            order=2 * place + 2,
        )
        link = bl.conv2d(groups[-1], cells, c.shapes[place], kernel, layer.stride, layer.padding)
        # As in the peers, a spike passes all the layers within its step.
        link.pre.when, link.pre.order = "thresholds", 2 * place + 1
        groups.append(cells)
        links.append(link)
    digits = b2.NeuronGroup(CLASSES, "score : 1")
    vote = b2.Synapses(groups[-1], digits, "w : 1", on_pre="score += w")
    vote.connect()
    vote.w = weights[-1].T.ravel()
    train = {each.w: bl.Trainable(scale=1) for each in (*links, vote)}
    net = b2.Network(*groups, *links, digits, vote)
    model = bl.mirror(net, groups[0], train, {}, detach=groups[1:])
    spikes = torch.tensor(spikes).flatten(2)
    return torch_training(
        [*model.parameters()], lambda: model(spikes)[digits].score / c.steps, labels
    )


def torch_step(c):
    """Each convolution takes all steps at once, channels last. The cells work in place."""
    import torch

    class Cells(torch.autograd.Function):
        @staticmethod
        def forward(ctx, drive):
            v, fired = drive.detach(), torch.empty_like(drive)
            torch.gt(v[0], 1, out=fired[0])
            for step in range(1, len(v)):
                v[step].add_(
                    torch.addcmul(v[step - 1], v[step - 1], fired[step - 1], value=-1), alpha=BETA
                )
                torch.gt(v[step], 1, out=fired[step])
            ctx.save_for_backward(v, fired)
            return fired

        @staticmethod
        def backward(ctx, gradient):
            v, fired = ctx.saved_tensors
            later = torch.zeros_like(v[0])
            for step in range(len(v) - 1, -1, -1):
                root = v[step].sub_(1).abs_().mul_(STEEPNESS).add_(1)
                own = torch.div(gradient[step], root.square_(), out=root)
                later = own.add_(later, alpha=BETA).addcmul_(later, fired[step], value=-BETA)
            return v

    spikes, labels, weights = problem(c)
    spikes = torch.tensor(spikes).permute(1, 0, 3, 4, 2).contiguous()
    weights = [torch.tensor(each, requires_grad=True) for each in weights]

    def logits():
        x = spikes
        for layer, kernel in zip(c.layers, weights, strict=False):
            images = x.flatten(0, 1).movedim(3, 1)
            drive = torch.nn.functional.conv2d(images, kernel, None, layer.stride, layer.padding)
            x = Cells.apply(drive.movedim(1, 3).unflatten(0, (c.steps, c.batch)))
        return x.mean(0).movedim(3, 1).flatten(1) @ weights[-1].T

    return torch_training(weights, logits, labels)


def jax_step(c):
    """Each core takes its trials one by one, so that their activity stays in its cache."""
    import jax
    import jax.numpy as jnp
    import optax

    @jax.custom_jvp
    def fire(v):
        return (v > 1).astype(v.dtype)

    fire.defjvps(lambda change, _, v: change / (1 + STEEPNESS * jnp.abs(v - 1)) ** 2)

    def advance(v, drive):
        v = BETA * v + drive
        return jnp.where(v > 1, 0, v), fire(v)

    def convolved(x, kernel, layer, shape):
        """As windows times a matrix. Inside a loop, XLA's own convolution is 40 times slower."""
        stride, (filters, height, width) = layer.stride, shape
        spare = (-(side + 2 * layer.padding) % stride for side in x.shape[1:3])
        edges = [(layer.padding, layer.padding + each) for each in spare]
        x = jnp.pad(x, [(0, 0), *edges, (0, 0)])
        x = x.reshape(len(x), x.shape[1] // stride, stride, -1, stride, x.shape[3])
        taps = [divmod(tap, stride) for tap in range(layer.size)]
        windows = [x[:, i : i + height, a, j : j + width, b] for i, a in taps for j, b in taps]
        matrix = kernel.transpose(2, 3, 1, 0).reshape(-1, filters)
        drive = jnp.concatenate(windows, -1).reshape(-1, len(matrix)) @ matrix
        return drive.reshape(-1, height, width, filters)

    def loss_of(weights, x, label):
        for layer, kernel, shape in zip(c.layers, weights, c.shapes[1:], strict=False):
            drive = convolved(x, kernel, layer, shape)
            x = jax.lax.scan(advance, jnp.zeros_like(drive[0]), drive)[1]
        logits = weights[-1] @ x.mean(0).transpose(2, 0, 1).ravel()
        return -jax.nn.log_softmax(logits)[label]

    def update(weights, moments, spikes, labels):
        each = jax.lax.map(lambda one: jax.value_and_grad(loss_of)(weights, *one), (spikes, labels))
        loss, gradients = jax.lax.pmean(jax.tree.map(lambda a: a.mean(0), each), "cores")
        change, moments = adam.update(gradients, moments)
        return (
            optax.apply_updates(weights, change),
            moments,
            loss,
            jnp.linalg.norm(gradients[0].ravel()),
        )

    spikes, labels, weights = problem(c)
    adam, cores = optax.adam(LEARNING_RATE), jax.device_count()
    update = jax.pmap(update, "cores")
    data = (np.moveaxis(spikes, 2, 4), labels)
    data = jax.pmap(lambda own: own)([x.reshape(cores, -1, *x.shape[1:]) for x in data])
    state = jax.tree.map(lambda a: np.stack([a] * cores), [weights, adam.init(weights)])

    def step():
        state[0], state[1], loss, size = jax.block_until_ready(update(*state, *data))
        return float(np.asarray(loss)[0]), float(np.asarray(size)[0])

    return step


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("networks", nargs="*", metavar="NETWORK", help=", ".join(NETWORKS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    # Otherwise the peers' large buffers go back to the system after every step.
    os.environ |= {"MALLOC_TRIM_THRESHOLD_": str(2**33), "MALLOC_MMAP_MAX_": "0"}
    for name in args.networks or NETWORKS:
        c = NETWORKS[name]
        contenders = {
            "brainlearn": contender(brainlearn_step, c),
            "torch": contender(torch_step, c),
        }
        if importlib.util.find_spec("jax"):
            devices = f"--xla_force_host_platform_device_count={math.gcd(c.batch, os.cpu_count())}"
            contenders["jax"] = contender(jax_step, c, environment={"XLA_FLAGS": devices})
        results = race(contenders, args.rounds, repeats=3)
        fastest = min(each.ms for peer, each in results.items() if peer != "brainlearn")
        print(f"{name}: {fastest / results['brainlearn'].ms:.1f} times as fast as the fastest peer")
        for peer, each in results.items():
            loss, size = each.first
            print(f"  {peer:<12}{each.ms:8.1f} ms   first loss {loss:.4f}, gradient {size:.4f}")


if __name__ == "__main__":
    main()
