"""Recognise NIR's neurons in a step's linear forms."""

from dataclasses import dataclass, replace

import networkx as nx
import numpy as np
from scipy.sparse import triu

from brainlearn.errors import UnsupportedError
from brainlearn.exchange.forms import ONE, Form, Signal, is_diagonal
from brainlearn.exchange.stepping import Firing, Step

_ROUNDING = 1e-14
_ROUND = 2.0**-10  # weights that are multiples of this add up without rounding
AFTER_RESETS = (
    "Deliver spikes after the reset: "
    "net.schedule = ['start', 'groups', 'thresholds', 'resets', 'synapses', 'end']"
)


@dataclass(eq=False)
class Units:
    """A layer with ``v = decay*v + drive`` in each step, whose ``signal`` is v or its spikes.

    With a ``current_decay``, the drive passes through a current of that kind first. Spikes reset v,
    to ``reset`` or by subtraction, unless there is no ``decay`` and so no memory. One that
    ``loses`` misses the drive of the step after a spike.
    """

    signal: Signal
    drive: Form
    decay: np.ndarray | None = None
    current_decay: np.ndarray | None = None
    threshold: np.ndarray | None = None
    reset: np.ndarray | None = None
    loses: bool = False
    is_output: bool = False

    @property
    def kind(self) -> str:
        if self.decay is None:
            return "Output" if self.is_output else "Threshold"
        stem = "I" if (self.decay == 1).all() else "LI" if self.current_decay is None else "CubaLI"
        return stem if self.threshold is None else f"{stem}F"


def graph_of(layers: list[Units]) -> nx.DiGraph:
    graph = nx.DiGraph()
    graph.add_nodes_from(layer.signal for layer in layers)
    graph.add_edges_from((each, layer.signal) for layer in layers for each in layer.drive.sources)
    return graph


def recognised(step: Step, outputs: dict[Signal, Form]) -> list[Units]:
    """The layers of a step, and then one for each output. Problems are added to the step's."""
    forms = step.definitions | outputs
    own = {each for f in step.firings.values() for each in (f.tested, f.kept, f.lost)}
    voltages = {(f.tested.owner, f.tested.variable) for f in step.firings.values()}
    live = {ONE, *own, *forms, *step.firings, *step.inputs}  # an inactive group never fires
    forms = {key: form.without(set(form.sources) - live) for key, form in forms.items()}
    layers = []
    for signal in [each for each in step.definitions if each not in own]:
        if (value := _without_memory(signal, forms[signal])) is not None:
            own_form = forms.pop(signal)
            held = any(form.ages(signal).keys() - {0} for form in [own_form, *forms.values()])
            delays = held and value.sources and (signal.owner, signal.variable) not in voltages
            step.has_delays |= bool(delays)
            forms = {key: form.substituted(signal, value) for key, form in forms.items()}
    for signal in [each for each in forms if each not in own and each not in outputs]:
        with step.problems.about(signal.owner, f"'{signal.variable}'"):
            layers.append(Units(signal, *_leaking(forms[signal], signal, is_visible=True)))
    for spikes, firing in step.firings.items():
        with step.problems.about(spikes.owner, f"'{firing.tested.variable}'"):
            layer = _firing(spikes, firing, forms)
            layers.append(_strict(layer) if firing.at_equality else layer)
    return layers + [Units(signal, forms[signal], is_output=True) for signal in outputs]


def refuse_hidden_sources(step: Step, layers: list[Units]) -> None:
    hidden = {each for f in step.firings.values() for each in (f.tested, f.kept, f.lost)}
    for layer in layers:
        for source in filter(hidden.__contains__, layer.drive.sources):
            text = f"uses '{source.label}', but NIR's spiking neurons show only their spikes"
            step.problems.add(layer.signal.label, text)
        if not all(np.isfinite(matrix.data).all() for matrix in layer.drive.terms.values()):
            step.problems.add(layer.signal.label, "has values that are not finite")


def _without_memory(signal: Signal, form: Form) -> Form | None:
    """A variable's value without its own past, if it only passes values on, or along a line."""
    if any(triu(matrix).nnz for matrix in form.ages(signal).values()):
        return None
    value, passed = Form(form.size), form
    while passed.terms:
        rest = passed.without([signal])
        value, passed = value + rest, (passed - rest).substituted(signal, form)
    return value


def _leaking(form: Form, past: Signal, is_visible: bool) -> tuple[Form, np.ndarray]:
    """Split a value into its drive, and the share that it keeps of its own ``past``."""
    decay = form.diagonal(past, 1)
    drive = form - Form.of(past, 1) * decay
    decay = np.where(abs(decay - 1) < _ROUNDING, 1, decay)
    if not np.isfinite(decay).all():
        raise UnsupportedError("has a step that is not finite. Is a time constant zero?")
    if decay.max() > 1 or decay.min() < decay.max() == 1:
        if not is_visible:
            fault = "grows by itself" if decay.max() > 1 else "leaks in some neurons only"
            raise UnsupportedError(
                f"{fault}, and NIR's spiking layers leak throughout or not at all"
            )
        return form - Form.of(past, 1), np.ones(form.size)  # an integrator, with a loop
    return drive, decay


def _firing(spikes: Signal, firing: Firing, forms: dict[Signal, Form]) -> Units:
    if firing.kept is None:
        return Units(spikes, forms[firing.tested], threshold=firing.threshold)
    drive, decay = _leaking(forms[firing.tested], firing.kept, is_visible=False)
    if firing.lost is not None:
        if not (drive - Form.of(firing.lost, 1) * decay).is_constant:
            raise UnsupportedError(
                "loses the spikes that arrive in the step of its reset, but not its other input. "
                + AFTER_RESETS
            )
        drive = drive.substituted(firing.lost, forms[firing.lost])
        if any(source.variable for source in drive.sources) or drive.ages(ONE).keys() - {0}:
            raise UnsupportedError("changes between its threshold and its reset, and not by spikes")
    loses = firing.lost is not None
    return Units(spikes, drive, decay, None, firing.threshold, firing.reset, loses)


def _strict(layer: Units) -> Units:
    """NIR fires only above a threshold, so lower it by less than the voltage can resolve.

    One that only counts round weights leaves room for a gap that float32 keeps too.
    """
    assert layer.threshold is not None
    parts = [layer.threshold, *(matrix.data for matrix in layer.drive.terms.values())]
    parts += [] if layer.reset is None else [layer.reset]
    counts = layer.kind == "IF" and not any(source.variable for source in layer.drive.sources)
    if counts and not (np.concatenate(parts) % _ROUND).any():
        return replace(layer, threshold=layer.threshold - _ROUND / 2)
    lowered = layer.threshold * (1 - 1e-12 * np.sign(layer.threshold))
    return replace(layer, threshold=np.nextafter(lowered, -np.inf))


def with_currents(layers: list[Units]) -> list[Units]:
    """Join a layer and the currents that feed it alone, if those decay alike, into one node."""
    graph, by_signal = graph_of(layers), {layer.signal: layer for layer in layers}
    for layer in layers:
        currents = [
            by_signal[source]
            for source in layer.drive.sources
            if source in by_signal
            and by_signal[source].kind == "LI"
            and [*graph[source]] == [layer.signal] != [source]
            and all(map(is_diagonal, layer.drive.ages(source).values()))
        ]
        if layer.kind not in ("LI", "LIF") or layer.signal not in by_signal or not currents:
            continue
        decays = [current.decay for current in currents if current.decay is not None]
        decay = decays[0]
        direct = layer.drive.without([current.signal for current in currents])
        fed = {source for current in currents for source in current.drive.sources}
        if fed.issuperset(direct.sources) and np.allclose(decays, decay, rtol=_ROUNDING, atol=0):
            # Whatever reaches v directly can pass through the current, if the next step undoes it.
            drive = layer.drive - direct.aged(1) * decay
            for current in currents:
                drive = drive.substituted(current.signal, current.drive)
                del by_signal[current.signal]
            layer.drive, layer.current_decay = drive, decay
    return list(by_signal.values())


def with_loops_joined(layers: list[Units]) -> list[Units]:
    """Join like layers that drive each other a step later, as only a loop's last edge waits."""
    for loop in nx.strongly_connected_components(graph_of(layers)):
        members = [layer for layer in layers if layer.signal in loop]
        kinds = {(layer.kind, layer.reset is None, layer.loses) for layer in members}
        at_once = any((each, 0) in layer.drive.terms for layer in members for each in loop)
        if len(members) < 2 or len(kinds) > 1 or at_once or members[0].threshold is None:
            continue
        ends = np.cumsum([0, *(layer.signal.size for layer in members)])
        whole = Signal("_".join(layer.signal.owner for layer in members), int(ends[-1]))
        joined = replace(members[0], signal=whole, drive=Form(whole.size))
        for name in ("decay", "current_decay", "threshold", "reset"):
            if getattr(joined, name) is not None:
                setattr(joined, name, np.concatenate([getattr(each, name) for each in members]))
        layers = [joined, *(layer for layer in layers if layer.signal not in loop)]
        places = list(map(np.arange, ends, ends[1:]))
        for member, own in zip(members, places, strict=True):
            joined.drive += member.drive.added_to(own, whole.size)
        for member, own in zip(members, places, strict=True):
            for layer in layers:
                layer.drive = layer.drive.substituted(member.signal, Form.of(whole).at(own))
    return layers


def repeater(signal: Signal, drive: Form) -> Units:
    """Neurons that fire when their drive is 1. Unlike a Threshold, every library takes them."""
    zeros = np.zeros(signal.size)
    return Units(signal, drive, zeros, None, zeros + 0.5, zeros)


def losing_input(layer: Units) -> list[Units]:
    """Two layers that lose input as Brian2 does when it delivers spikes before the reset.

    Only a reset can erase input in NIR. So each spike makes its neuron fire again in the next step,
    which resets it to where it would be without input. The second layer drops that extra spike.
    """
    spikes, drive = layer.signal, layer.drive
    assert layer.decay is not None and layer.reset is not None and layer.threshold is not None
    rest = layer.decay * layer.reset + drive.bias()
    if (rest > layer.threshold).any():
        raise UnsupportedError(f"fires in every step, and so loses all input. {AFTER_RESETS}")
    lowest = layer.decay * rest + drive.bias()
    for matrix in drive.without([ONE]).terms.values():
        lowest = lowest + np.ravel(matrix.minimum(0).sum(axis=1))
    way = np.nan_to_num(abs(layer.threshold - lowest) + abs(layer.threshold), posinf=0)
    kick = Form.of(spikes, 1) * np.where(way > 0, 2 * way, 1)
    doubled = replace(spikes, owner=f"{spikes.owner}_doubled")
    return [
        replace(layer, signal=doubled, drive=drive + kick, reset=rest, loses=False),
        repeater(spikes, Form.of(doubled) - Form.of(spikes, 1)),
    ]
