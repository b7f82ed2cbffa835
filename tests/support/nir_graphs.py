"""NIR graphs, and a plain loop that runs them as the format's paper does."""

import nir
import numpy as np
import torch
import torch.nn.functional as F

import brainlearn as bl

DT = 1e-3


def neurons(kind, shape, rng):
    def between(low, high):
        return rng.uniform(low, high, shape)

    fields = {"r": between(200, 400) if kind in ("I", "IF") else between(2, 4)}
    if "Cuba" in kind:
        fields |= {"tau_syn": between(2, 4) * DT, "tau_mem": between(3, 9) * DT}
        fields |= {"w_in": between(1, 2), "v_leak": between(-0.1, 0.3)}
    elif "L" in kind:
        fields |= {"tau": between(3, 9) * DT, "v_leak": between(-0.1, 0.3)}
    if kind.endswith("F"):
        fields |= {"v_threshold": between(0.5, 1), "v_reset": between(-0.3, 0.2)}
    return getattr(nir, kind)(**fields)


def affine(rows, columns, rng):
    return nir.Affine(rng.normal(0.2, 0.6, (rows, columns)), rng.normal(0, 0.1, rows))


def graph(edges, **nodes):
    """``edges`` has chains of names, such as ``"a b c, b b"``."""
    chains = [chain.split() for chain in edges.split(",")]
    pairs = [pair for chain in chains for pair in zip(chain, chain[1:], strict=False)]
    return nir.NIRGraph(nodes, pairs, type_check=False)


def chain(shape, *nodes):
    named = {f"n{k}": node for k, node in enumerate(nodes)}
    ends = {"input": nir.Input(np.array(shape)), "output": nir.Output(None)}
    return graph(" ".join(["input", *named, "output"]), **named, **ends)


def reference(graph, x, closing=(), subtract=False, dt=DT):
    """The output for ``x`` of shape (batch, steps, ...). The ``closing`` edges wait for a step."""
    states, last, outputs = {name: {} for name in graph.nodes}, {}, []
    for frame in x.unbind(1):
        now = {name: frame for name, node in graph.nodes.items() if isinstance(node, nir.Input)}

        def value(name, now=now, last=last):
            if name not in now:
                edges = [edge for edge in graph.edges if edge[1] == name]
                u = sum(last.get(a, 0) if (a, b) in closing else value(a) for a, b in edges)
                now[name] = _step(graph.nodes[name], u, states[name], subtract, dt)
            return now[name]

        last = {name: value(name) for name in graph.nodes}
        outputs.append(last[next(iter(graph.outputs))].flatten(1))
    return torch.stack(outputs, 1)


def _step(node, u, state, subtract, dt):
    p = {key: torch.tensor(a) for key, a in vars(node).items() if isinstance(a, np.ndarray)}
    v, kind = state.get("v", 0), type(node).__name__
    match kind:
        case "Output":
            return u
        case "Linear" | "Affine":
            return (p["weight"] @ u[..., None])[..., 0] + p.get("bias", 0)
        case "Scale":
            return p["scale"] * u
        case "Conv1d" | "Conv2d":
            options = node.stride, node.padding, node.dilation, node.groups
            return getattr(F, kind.lower())(u, p["weight"], p["bias"], *options)
        case "SumPool2d" | "AvgPool2d":
            options = (tuple(each) for each in (node.kernel_size, node.stride, node.padding))
            return F.avg_pool2d(u, *options, divisor_override=1 if "Sum" in kind else None)
        case "Flatten":
            return u.flatten(node.start_dim + 1, node.end_dim + (node.end_dim >= 0))
        case "Threshold":
            return (u > p["threshold"]).double()
        case "Delay":
            past = state["past"] = [u, *state.get("past", [])]
            return sum(each * ((p["delay"] / dt).round() == k) for k, each in enumerate(past))
        case "I" | "IF":
            v = v + dt * p["r"] * u
        case "LI" | "LIF":
            v = v + dt / p["tau"] * (p["v_leak"] - v + p["r"] * u)
        case "CubaLI" | "CubaLIF":
            current = state.get("I", 0)
            state["I"] = current = current + dt / p["tau_syn"] * (p["w_in"] * u - current)
            v = v + dt / p["tau_mem"] * (p["v_leak"] - v + p["r"] * current)
    state["v"] = v
    if not kind.endswith("F"):
        return v
    fires = v > p["v_threshold"]
    state["v"] = torch.where(fires, v - p["v_threshold"] if subtract else p["v_reset"], v)
    return fires.double()


def in_brian(imported, x):
    """An imported network's output, from Brian2's numpy target."""
    out = bl.simulate(imported.net, {imported.input: x.flatten(2)}, "numpy")[imported.output]
    return out.spikes.double() if hasattr(imported.output, "count") else out.v
