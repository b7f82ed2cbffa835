"""Time to the same accuracy on real digits, since the peers' gradient is the full one.

Two layers of 512 LIF cells learn 4,000 bundled MNIST digits, as 50 ms of Poisson spikes, and 1,000
others are scored every 25 batches. All start from the same weights and see the same spikes. Only
training steps are timed, without the first, which compiles.
"""

import time

import numpy as np
from harness import alone
from tasks import make_data, task

from brainlearn.datasets import load_mnist

TASK = task("W4", n_hid=512, steps=50)
BATCHES, EVERY, GOAL, SEEDS, RATE = 250, 25, 0.9, 3, 2e-3


def with_brainlearn(**options):
    import torch
    import workloads

    parts = workloads.build(TASK, make_data(TASK), **options)
    trace, optimiser = parts.objects[-1], torch.optim.Adam(parts.model.parameters(), lr=RATE)
    for value in parts.model.trained:  # so that a step of Adam means the same as the peer's
        value.assign(np.asarray(value().detach()), 1.0)

    def scores(x):
        return parts.model(torch.from_numpy(x))[trace].v.mean(1)

    def step(x, y):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(scores(x), torch.from_numpy(y)).backward()
        optimiser.step()

    return step, lambda x: torch.no_grad()(scores)(x).numpy()


def with_jax():
    import jax
    import optax
    import peer_jax as peer

    peer.keep_heap()
    adam, weights = optax.adam(RATE), make_data(TASK).trained
    state = [weights, adam.init(weights)]

    def scan(cell, carried, xs):
        return jax.lax.scan(cell, carried, xs)[1]

    def run(w, x, y):
        own = task("W4", n_hid=TASK.n_hid, batch=len(y))
        loss, spikes = peer.w4(own, w, x.swapaxes(0, 1).astype("float32"), y, scan)
        return loss, peer.readout(own, scan, peer.project(spikes[1], w["out"])).mean(0)

    @jax.jit
    def update(w, moments, x, y):
        change, moments = adam.update(jax.grad(run, has_aux=True)(w, x, y)[0], moments)
        return optax.apply_updates(w, change), moments

    def step(x, y):
        state[:] = jax.block_until_ready(update(*state, x, y))

    scores = jax.jit(lambda w, x: run(w, x, np.zeros(len(x), int))[1])
    return step, lambda x: np.asarray(scores(state[0], x))


def learn(make, seed, **options):
    """The seconds of training after which the goal was first met, and the last accuracy."""
    digits, random = load_mnist()[0][:5000], np.random.default_rng(seed)
    order = np.random.default_rng(0).permutation(5000)
    chances = (digits.images.reshape(5000, 1, -1) * (0.15 / 255)).astype(np.float32)

    def spikes(rows):
        return random.random((len(rows), TASK.steps, TASK.n_in), np.float32) < chances[rows]

    (step, scores), labels = make(**options), digits.labels.astype(np.int64)
    held_out, spent, reached = spikes(order[4000:]), 0.0, np.inf
    for number in range(1, BATCHES + 1):
        x = spikes(rows := random.choice(order[:4000], TASK.batch))
        start = time.perf_counter()
        step(x, labels[rows])
        spent += (time.perf_counter() - start) * (number > 1)
        if number % EVERY == 0 and (reached == np.inf or number == BATCHES):
            accuracy = np.mean(scores(held_out).argmax(1) == labels[order[4000:]])
            reached = min(reached, spent) if accuracy >= GOAL else reached
    return reached, accuracy


def main():
    print(f"\n| | s to {GOAL:.0%}, for each seed | % after {BATCHES} batches |\n|---|---|---|")
    for name, make, options in [
        ("brainlearn", with_brainlearn, {}),
        ("brainlearn, full gradient", with_brainlearn, {"sampling": 0}),
        ("JAX", with_jax, {}),
    ]:
        seconds, accuracies = np.array([alone(learn, make, k, **options) for k in range(SEEDS)]).T
        cells = (", ".join(f"{x:.1f}" for x in each) for each in (seconds, 100 * accuracies))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
