"""Make the Brian2 objects for a graph's layers, scheduled as NIR's reference runs them."""

import re
from collections.abc import Mapping
from itertools import count
from typing import Any

import numpy as np
from brian2 import (
    BrianObject,
    Clock,
    NeuronGroup,
    SpikeGeneratorGroup,
    SpikeMonitor,
    StateMonitor,
    Synapses,
    TimedArray,
    second,
)

from brainlearn.brian import connect
from brainlearn.exchange.wiring import Feed, Layer

# By the type of the node, without its spikes. u is the sum of its inputs.
_EQUATIONS = {
    "I": "dv/dt = r*u : 1\nr : Hz",
    "LI": "dv/dt = (v_leak - v + r*u)/tau : 1\ntau : second\nr : 1\nv_leak : 1",
    # NIR moves v by this step's new current, where Euler's method would take the old one.
    "CubaLI": """
        dI/dt = (w_in*u - I)/tau_syn : 1
        dv/dt = (v_leak - v + r*I_new)/tau_mem : 1
        I_new = I + dt*(w_in*u - I)/tau_syn : 1
        tau_syn : second
        tau_mem : second
        r : 1
        v_leak : 1
        w_in : 1""",
}
_OF_SPIKES = ("threshold", "v_threshold", "v_reset")
_THRESHOLDS = {"Threshold": "v > threshold", "Sum": "v > 0.5"}
RESETS = {
    None: "v = v_reset",
    "zero": "v = 0",
    "subtract": "v -= v_threshold",
    "subtract_after_leak": "v -= v_threshold/{kept}",  # all of it, once the next step has leaked
}
_KEPT = {"LIF": "(1 - dt/tau)", "CubaLIF": "(1 - dt/tau_mem)"}
# The turns of one layer. A SpikeMonitor takes the one after the threshold.
_SUM, _UPDATE, _CLEAR, _THRESHOLD, _MONITOR, _RESET, _SEND = _TURNS = range(7)
# Brian2 names the parts of an object by adding these to its name.
_BRIANS_ENDINGS = re.compile(
    r"_(?=stateupdater|spike|pre|post|summed|run_regularly|codeobject|subg)"
)


class Builder:
    """Builds each layer's group and its incoming synapses. ``resets`` is by the layer's name."""

    def __init__(
        self,
        layers: list[Layer],
        dt: float,
        time_unit: float,
        resets: Mapping[str, str | None],
        loop_bias_at_start: bool,
    ) -> None:
        self.objects: list[BrianObject] = []
        self.nodes: dict[str, Any] = {}
        self.inputs: dict[str, Any] = {}
        self.biases: dict[str, Any] = {}
        self._clock, self._time_unit, self._resets = Clock(dt * second), time_unit, resets
        self._loop_bias_at_start = loop_bias_at_start
        self._names: set[str] = set()
        self._starts = {layer: place * len(_TURNS) for place, layer in enumerate(layers)}
        self._groups = {
            layer: self._input(layer) if layer.kind == "Input" else self._group(layer)
            for layer in layers
        }
        for layer, group in self._groups.items():
            self.objects.append(group)
            self.nodes |= {layer.name: group} if layer.node else {}
            for feed, variable in zip(layer.feeds, _input_variables(layer), strict=True):
                self._connect(feed, layer, variable)

    def monitor(self, name: str, layer: Layer) -> SpikeMonitor | StateMonitor:
        group, own = self._groups[layer], self._name(name)
        if layer.fires:
            self.nodes[name] = SpikeMonitor(group, name=own)
        else:
            self.nodes[name] = StateMonitor(group, "v", record=True, when="end", name=own)
        self.objects.append(self.nodes[name])
        return self.nodes[name]

    def _name(self, text: str) -> str:
        """A name that is safe in Brian2's code and file names, whatever a file calls its node."""
        stem = "_".join(re.findall("[A-Za-z0-9]+", text))[:40]
        stem = _BRIANS_ENDINGS.sub("", stem if stem[:1].isalpha() else f"node_{stem}".rstrip("_"))
        names = (f"{stem}_{number}" if number else stem for number in count())
        name = next(each for each in names if each.lower() not in self._names)
        self._names.add(name.lower())
        return name

    def _schedule(self, runner: Any, layer: Layer, turn: int) -> None:
        runner.when, runner.order = "groups", self._starts[layer] + turn

    def _input(self, layer: Layer) -> Any:
        name, clock = self._name(layer.name), self._clock
        if layer.fires:
            group = SpikeGeneratorGroup(layer.size, [], [] * second, clock=clock, name=name)
            self._schedule(group, layer, _THRESHOLD)
            self.inputs[layer.name] = group
            return group
        values = TimedArray(np.zeros((1, layer.size)), dt=clock.dt)
        function = f"stimulus_{len(self.inputs)}" if self.inputs else "stimulus"
        group = NeuronGroup(
            layer.size, "v : 1", namespace={function: values}, clock=clock, name=name
        )
        self._schedule(group.run_regularly(f"v = {function}(t, i)"), layer, _UPDATE)
        self.inputs[layer.name] = values
        return group

    def _group(self, layer: Layer) -> NeuronGroup:
        equations = _EQUATIONS.get(layer.kind.removesuffix("F"))
        values = self._parameters(layer)
        # Spikes add up in `arrived`, which is cleared once it has been used. What closes a loop
        # comes after that, and so is found in the next step. So is its bias, in `carried`.
        inputs, biases = list(dict.fromkeys(_input_variables(layer))), _bias_variables(layer)
        late = [name for name, feed in biases.items() if feed.late and not self._loop_bias_at_start]
        inputs += [name for name in biases if name not in late] + ["carried"] * bool(late)
        clearing = ["arrived = 0"] * ("arrived" in inputs)
        clearing += [f"carried = {' + '.join(late)}"] * bool(late)
        declared = [*inputs, *late, *(name for name in values if name in _OF_SPIKES)]
        lines = [equations or "v : 1", f"u = {' + '.join(inputs)} : 1"]
        threshold = _THRESHOLDS.get(layer.kind, "v > v_threshold")
        reset = RESETS[self._resets.get(layer.name)] if equations else ""
        group = NeuronGroup(
            layer.size,
            "\n".join([*lines, *(f"{name} : 1" for name in declared)]),
            method="euler",
            threshold=threshold if layer.fires else None,
            reset=reset.format(kept=_KEPT.get(layer.kind, 1)) if layer.fires else None,
            namespace={},
            clock=self._clock,
            name=self._name(layer.name),
        )
        group.set_states(values | {name: feed.bias for name, feed in biases.items()}, units=False)
        self.biases |= {f.node.name: getattr(group, name) for name, f in biases.items() if f.node}

        if equations is None:
            self._schedule(group.run_regularly("v = u"), layer, _UPDATE)
        if clearing:
            self._schedule(group.run_regularly("\n".join(clearing)), layer, _CLEAR)
        self._schedule(group.state_updater, layer, _UPDATE)
        for runners, turn in (group.thresholder, _THRESHOLD), (group.resetter, _RESET):
            for runner in runners.values():
                self._schedule(runner, layer, turn)
        return group

    def _parameters(self, layer: Layer) -> dict[str, np.ndarray]:
        """In SI units."""
        values = dict(layer.node.values) if layer.node else {}
        for name in values.keys() & {"tau", "tau_syn", "tau_mem"}:
            values[name] = values[name] * self._time_unit
        if layer.kind in ("I", "IF"):
            values["r"] = values["r"] / self._time_unit
        if self._resets.get(layer.name):
            values.pop("v_reset", None)
        return values

    def _connect(self, feed: Feed, layer: Layer, variable: str) -> None:
        model, code = ["w : 1"] if feed.node else [], None
        if feed.source.fires:
            code = f"{variable}_post += {'w' if feed.node else 1}"
        else:
            model.append(f"{variable}_post = {'w*' if feed.node else ''}v_pre : 1 (summed)")
        synapses = Synapses(
            self._groups[feed.source],
            self._groups[layer],
            "\n".join(model),
            on_pre=code,
            namespace={},
            clock=self._clock,
            name=self._name(feed.node.name if feed.node else f"{feed.source.name} to {layer.name}"),
        )
        connect(synapses, *feed.ends, feed.node.convolution if feed.node else None)
        if feed.node:
            synapses.w_ = feed.node.weights
            self.nodes[feed.node.name] = synapses
        if feed.steps is not None:
            synapses.delay = feed.steps * self._clock.dt
        if code:
            self._schedule(synapses.pre, feed.source, _SEND)
        for updater in synapses.summed_updaters.values():
            self._schedule(updater, layer, _SUM)
        self.objects.append(synapses)


def _numbered(stem: str, number: int) -> str:
    return f"{stem}_{number}" if number else stem


def _input_variables(layer: Layer) -> list[str]:
    """Where each feed ends. Brian2 needs a variable of its own for each sum."""
    numbers = count()
    return [
        "arrived" if feed.source.fires else _numbered("summed", next(numbers))
        for feed in layer.feeds
    ]


def _bias_variables(layer: Layer) -> dict[str, Feed]:
    biased = sorted((feed for feed in layer.feeds if feed.bias is not None), key=lambda f: f.late)
    return {_numbered("bias", number): feed for number, feed in enumerate(biased)}
