"""Write recognised layers as NIR's nodes and edges, in the forms that most libraries read."""

from dataclasses import dataclass
from typing import Any

import networkx as nx
import numpy as np
from scipy.sparse import csr_array

from brainlearn.exchange.forms import ONE, Form, Signal, is_diagonal
from brainlearn.exchange.graphs import about, nir_package
from brainlearn.exchange.units import Units
from brainlearn.ir import check_room_for

# Norse and snnTorch read no Scale node, so a diagonal is written as a matrix up to this size.
_LARGEST_DIAGONAL = 2048


@dataclass
class _Path:
    """From a source through a matrix, with delays in steps ``before`` and ``after`` it."""

    source: Signal
    matrix: csr_array
    before: np.ndarray
    after: np.ndarray
    bias: np.ndarray | None = None


class Writer:
    """``graph`` is that of `wired`. An importer finds the same loops, as edges keep their order."""

    def __init__(
        self, layers: list[Units], graph: nx.DiGraph, leads: dict[Signal, int], dt: float
    ) -> None:
        self._nir, self._graph, self._dt = nir_package(), graph, dt
        self._layers = {layer.signal: layer for layer in layers}
        self.nodes: dict[str, Any] = {}
        self.edges: list[tuple[str, str]] = []
        self._names = {
            signal: self._add(signal.node_name, self._node(signal, leads[signal]))
            for signal in sorted(graph, key=lambda each: graph.nodes[each]["place"])
        }
        paths = {layer.signal: self._paths(layer) for layer in layers}
        for source in self._names:
            for target in dict.fromkeys([source, *graph[source]]):
                for path in (each for each in paths.get(target, ()) if each.source is source):
                    with about(f"from '{source.label}' to '{target.label}'"):
                        self._write(path, target)

    def _add(self, name: str, node: Any) -> str:
        while name in self.nodes:
            name += "_"
        self.nodes[name] = node
        return name

    def _node(self, signal: Signal, lead: int) -> Any:
        nir, dt, shape = self._nir, self._dt, np.array([signal.size])
        if (layer := self._layers.get(signal)) is None:
            return nir.Input(shape, metadata={"dt": dt})
        if layer.is_output:
            return nir.Output(shape, metadata={"steps_early": lead})
        if layer.decay is None:
            return nir.Threshold(layer.threshold)
        zeros = np.zeros(signal.size)
        fields: dict[str, Any] = {"r": zeros + 1 / dt}
        if layer.current_decay is not None:
            tau_syn, tau_mem = dt / (1 - layer.current_decay), dt / (1 - layer.decay)
            fields = {"tau_syn": tau_syn, "tau_mem": tau_mem, "v_leak": zeros}
            fields |= {"w_in": tau_syn / dt, "r": tau_mem / dt}
        elif layer.kind in ("LI", "LIF"):
            fields = {"tau": dt / (1 - layer.decay), "r": zeros + 1, "v_leak": zeros}
        if layer.threshold is not None:
            fields["v_threshold"] = layer.threshold
            if layer.reset is None:
                fields["metadata"] = {"reset": "subtract"}
            elif layer.current_decay is not None:
                fields["v_reset"] = layer.reset
        return getattr(nir, layer.kind)(**fields)

    def _paths(self, layer: Units) -> list[_Path]:
        signal, drive = layer.signal, layer.drive
        if layer.kind in ("IF", "LIF") and layer.reset is not None:
            # Norse and snnTorch ignore v_reset. A spike onto its own neuron does the same.
            drive += Form.of(signal, 1) * (layer.reset * layer.decay)
        if layer.kind in ("LI", "LIF") and layer.decay is not None:
            drive *= 1 / (1 - layer.decay)  # Norse ignores r
        closing = {source: edge["closes"] for source, edge in self._graph.pred[signal].items()}
        closing |= {signal: True} if signal in drive.sources else {}
        paths = [
            path
            for source, closes in closing.items()
            for path in _split(source, drive.aged(-closes))
        ]
        for age in drive.ages(ONE):
            # The edge that closes a loop brings its bias from the second step on.
            late = age == 1 and not layer.is_output
            sources = [each for each, closes in closing.items() if closes == late] or [signal]
            free = (path for path in paths if path.source in sources and not path.after.any())
            if age > late or (carrier := next(free, None)) is None:
                paths.append(carrier := _empty(sources[0], signal.size, age - late))
            carrier.bias = drive.bias(age)
        return paths

    def _write(self, path: _Path, target: Signal) -> None:
        source_name, target_name = self._names[path.source], self._names[target]
        stem, nir = f"{source_name}_to_{target_name}", self._nir
        chain = [source_name]
        if path.before.any():
            chain.append(self._add(f"{stem}_delay", nir.Delay(path.before * self._dt)))
        if (node := self._linear(path, self._layers[target])) is not None:
            chain.append(self._add(stem, node))
        if path.after.any():
            chain.append(self._add(f"{stem}_delay", nir.Delay(path.after * self._dt)))
        self.edges += zip(chain, [*chain[1:], target_name], strict=True)

    def _linear(self, path: _Path, target: Units) -> Any:
        matrix = path.matrix
        if path.bias is None and is_diagonal(matrix):
            scale, source = matrix.diagonal(), self._layers.get(path.source)
            if target.decay is None and (scale == 1).all():
                return None
            if len(scale) > _LARGEST_DIAGONAL or (source is not None and source.threshold is None):
                return self._nir.Scale(scale)
        check_room_for(matrix.shape[0] * matrix.shape[1])
        weight = matrix.toarray()
        return (
            self._nir.Linear(weight) if path.bias is None else self._nir.Affine(weight, path.bias)
        )


def _empty(source: Signal, size: int, after: int = 0) -> _Path:
    matrix = csr_array((size, source.size))
    return _Path(source, matrix, np.zeros(source.size, int), np.full(size, after))


def _split(source: Signal, drive: Form) -> list[_Path]:
    """One path if each source unit, or else each target unit, has one delay. Or one for each."""
    ages = drive.ages(source)
    for side in ("before", "after"):
        path = _empty(source, drive.size)
        seen: set[int] = set()
        for age, matrix in ages.items():
            units = np.unique(matrix.nonzero()[side == "before"])
            if not seen.isdisjoint(units):
                break
            seen.update(units)
            getattr(path, side)[units if len(ages) > 1 else ...] = age
            path.matrix = path.matrix + matrix
        else:
            return [path]
    return [
        _Path(source, matrix, np.full(source.size, age), np.zeros(drive.size, int))
        for age, matrix in ages.items()
    ]
