"""Hold a mirror's values against Brian2, and one back end's gradients against another's."""

import brian2 as b2
import numpy as np
import torch

import brainlearn as bl

BOTH = "torch", "cpp"


def assert_close(actual, expected, tolerance=1e-9, what=""):
    """Equal to within a fraction of the expected values' own scale."""
    actual, expected = (
        torch.as_tensor(np.array(x) if not torch.is_tensor(x) else x).detach().cpu().double()
        for x in (actual, expected)
    )
    scale = float(expected[expected.isfinite()].abs().max()) if expected.isfinite().any() else 0
    torch.testing.assert_close(
        actual,
        expected,
        rtol=0,
        atol=tolerance * scale,
        equal_nan=True,
        msg=lambda text: f"{what}: {text}",
    )


def assert_matches_brian(net, duration, backend, namespace=None, device="cpu"):
    """Mirror ``net``, run both, and compare everything. Returns the number of spikes compared.

    Several back ends share one run of Brian2's.
    """
    options, start = {"namespace": namespace or {}, "dtype": torch.float64}, float(net.t)
    outs = {
        each: bl.mirror(net, backend=each, **options).to(device)(duration=duration, trials=2)
        for each in ([backend] if isinstance(backend, str) else backend)
    }
    net.run(duration, namespace=namespace or {})
    return min(assert_as_recorded(out, net, start, each) for each, out in outs.items())


def assert_as_recorded(out, net, start=0, backend="cpp"):
    """Hold the second trial against a network that has run from ``start`` on."""
    objects, spikes = {obj.name: obj for obj in net.sorted_objects}, 0
    for name, member in out.members.items():
        obj = objects[name]
        for variable in member.variables:
            if isinstance(obj, b2.EventMonitor):
                expected = _events_of(obj, variable, out[name].t.numpy(), start)
                spikes += int(expected.sum()) if variable == "count" else 0
            elif member.monitor:
                expected = obj.variables[variable].get_value()[obj.t_[:] >= start - 1e-12]
            else:
                expected = np.broadcast_to(getattr(obj, variable + "_")[:], member.size)
            what = f"{name}.{variable} on {backend}"
            assert_close(getattr(out[name], variable)[1], expected, what=what)
    return spikes


def _events_of(monitor, variable, times, start):
    new = monitor.t_[:] >= start - 1e-12
    dense = np.zeros((len(times), len(monitor.source)))
    values = 1 if variable in ("count", "spikes") else monitor.variables[variable].get_value()[new]
    dense[np.searchsorted(times, monitor.t_[:][new] - 1e-12), monitor.i[:][new]] = values
    return dense.sum(0) if variable == "count" else dense


def loss_on_everything(out):
    """A fixed random projection of every differentiable result."""
    generator, loss = torch.Generator().manual_seed(0), 0
    for name, member in out.members.items():
        for variable in member.variables:
            value = getattr(out[name], variable)
            weights = torch.randn(value.shape, generator=generator, dtype=torch.float64)
            if value.requires_grad and value.numel() and variable != "lastspike":
                size = value.detach().abs().max().clamp(min=1e-30)
                loss = loss + (value * weights.to(value) / size).sum()
    return loss


def gradients(model, *tensors, **options):
    """The loss's gradient for every parameter, and for every input that asks for one."""
    leaves = [*model.parameters(), *(tensor for tensor in tensors if tensor.requires_grad)]
    loss = loss_on_everything(model(*tensors, seed=3, **options))
    return torch.autograd.grad(loss, leaves, materialize_grads=True)


def assert_same_gradients(
    net,
    train,
    *tensors,
    backend="cpp",
    device="cpu",
    dtype=torch.float64,
    tolerance=1e-8,
    call=None,
    **options,
):
    """Hold a kernel's gradients against the interpreter's autograd. None may be all zero."""
    options = {"namespace": {}, "train": train, "dtype": dtype, **options}
    expected = gradients(bl.mirror(net, backend="torch", **options), *tensors, **(call or {}))
    model = bl.mirror(net, backend=backend, **options).to(device)
    actual = gradients(model, *(tensor.to(device) for tensor in tensors), **(call or {}))
    for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert theirs.isfinite().all() and theirs.any(), f"gradient {position} tests nothing"
        assert_close(ours, theirs, tolerance, f"gradient {position}")
    return model
