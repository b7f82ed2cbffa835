"""Read a NIR graph or file into one flat graph, and find the order of its nodes in a step."""

import os
import signal
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import networkx as nx
import numpy as np

from brainlearn.brian import results_of
from brainlearn.errors import UnsupportedError

Fields = dict[str, Any]  # a node, as a file has it
# The processor time that reading may take. A compressed file can hold a thousand times its size.
PATIENCE, _BYTES_PER_SECOND = 5.0, 2**17


def nir_package() -> ModuleType:
    try:
        return import_module("nir")
    except ImportError:
        raise ImportError("NIR needs the nir package: pip install 'brainlearn[nir]'") from None


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Say what a fault in a graph concerns."""
    try:
        yield
    except UnsupportedError as error:
        raise UnsupportedError(f"{subject}: {error}") from None
    except ValueError as error:
        raise ValueError(f"{subject}: {error}") from None


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def flat_graph(source: Any) -> nx.DiGraph:
    """Each node has its ``fields``. One of a nested graph is called ``outer.inner``."""
    if is_path(source):
        fields = _read(Path(source))
    elif isinstance(source, nir_package().NIRNode):
        fields = _fields_of(source)
    else:
        raise TypeError(f"expected a nir.NIRGraph or a file's path, not {type(source).__name__}")
    if _type_of(fields) != "NIRGraph":
        fields = {"nodes": {_type_of(fields).lower(): fields}, "edges": []}
    graph = nx.DiGraph()
    inputs, outputs = _unfold(fields, "", graph)
    if fed := [name for name in inputs if graph.in_degree(name)]:
        raise ValueError(f"an edge leads into the graph's input {fed[0]!r}")
    # As the nir package does, give open ends their Input and Output nodes.
    for name in [each for each in graph if not graph.in_degree(each) and each not in inputs]:
        inputs.append(_added(graph, f"input_{name}" if inputs else "input", "Input"))
        graph.add_edge(inputs[-1], name)
    for name in [each for each in graph if not graph.out_degree(each) and not outputs]:
        outputs.append(_added(graph, f"output_{name}" if outputs else "output", "Output"))
        graph.add_edge(name, outputs[-1])
    for names, kind in (inputs, "Input"), (outputs, "Output"):
        for name in names:
            graph.nodes[name]["fields"]["type"] = kind
    return graph


def step_order(graph: nx.DiGraph, first: list[Any]) -> dict[Any, int]:
    """Each node's place in a step. The edges that do not lead to a later place close loops.

    They are those that lead back on a walk from the ``first`` nodes, along the edges in order.
    """
    start, walked = object(), graph.copy()
    walked.add_edges_from((start, node) for node in [*first, *graph])
    finished = list(nx.dfs_postorder_nodes(walked, start))[:-1]
    return {node: place for place, node in enumerate(reversed(finished))}


def _read(path: Path) -> Fields:
    """In a process of its own, since some damage makes HDF5 crash or loop for ever."""
    nir_package()
    path.open("rb").close()  # a missing file is no damaged one
    try:
        (fields,) = results_of([partial(_read_in_time, path)])
    except RuntimeError:
        raise ValueError("it is damaged: HDF5 crashes on it, or never comes to its end") from None
    if fields is None:
        raise ValueError("it is an HDF5 file, but holds no NIR graph")
    return fields


def _read_in_time(path: Path) -> Fields | None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, PATIENCE + path.stat().st_size / _BYTES_PER_SECOND)
    # nir.read would hide that a file has no reset, and it rejects some sound graphs, such as those
    # with grouped convolutions.
    try:
        with import_module("h5py").File(path, "r") as file:
            return nir_package().serialization.hdf2dict(file["node"]) if "node" in file else None
    except Exception as error:
        raise ValueError(f"it is damaged, or no NIR file. HDF5 says: {error}") from None


def _fields_of(node: Any) -> Fields:
    own = (cls for cls in type(node).__mro__ if cls.__module__.startswith("nir."))
    kind = next((cls for cls in own if cls is not nir_package().NIRNode), type(node)).__name__
    fields = {**getattr(node, "__dict__", {}), "type": kind}
    if kind == "NIRGraph":
        if unknown := [name for name, inner in node.nodes.items() if inner is None]:
            raise ValueError(f"the nodes {unknown} are None: their exporter did not know them")
        fields["nodes"] = {name: _fields_of(inner) for name, inner in node.nodes.items()}
    elif kind in ("Input", "Output"):
        fields["shape"] = next(iter(fields[f"{kind.lower()}_type"].values()))
    return fields


def _type_of(fields: Any) -> str:
    if not isinstance(fields, dict) or not isinstance(fields.get("type"), str):
        raise ValueError("it has no type")
    return fields["type"]


def _members(nodes: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """HDF5 makes folders of the slashes in a name."""
    for name, fields in nodes.items():
        if isinstance(fields, dict) and {type(each) for each in fields.values()} == {dict}:
            yield from _members(fields, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", fields


def _added(graph: nx.DiGraph, name: str, kind: str) -> str:
    while name in graph:
        name += "_"
    graph.add_node(name, fields={"type": kind})
    return name


def _unfold(outer: Fields, prefix: str, graph: nx.DiGraph) -> tuple[list[str], list[str]]:
    """Add a graph's nodes and edges. Returns its inputs and outputs, which only pass values on."""
    where = f"the nested graph {prefix[:-1]!r}" if prefix else "the graph"
    if not isinstance(outer.get("nodes"), dict) or not outer["nodes"]:
        raise ValueError(f"{where} has no nodes")
    ports: dict[str, list[str]] = {"Input": [], "Output": []}
    ends: dict[str, tuple[list[str], list[str]]] = {}  # where edges to and from a name attach
    for name, fields in _members(outer["nodes"]):
        with about(f"node {prefix + name!r}"):
            kind = _type_of(fields)
        if kind == "NIRGraph":
            ends[name] = inputs, outputs = _unfold(fields, f"{prefix}{name}.", graph)
            ends |= {port.removeprefix(prefix): ([port], [port]) for port in inputs + outputs}
            continue
        own = _added(graph, prefix + name, kind)
        graph.nodes[own]["fields"] = fields | {"type": "Identity" if kind in ports else kind}
        ports.get(kind, []).append(own)
        ends[name] = [own], [own]

    def attached(name: str, leaving: bool) -> str:
        if name not in ends:
            raise ValueError(f"{where} has an edge at {name!r}, but no such node")
        if len(found := ends[name][leaving]) != 1:
            names = [each.removeprefix(prefix) for each in found]
            what = "outputs" if leaving else "inputs"
            raise ValueError(f"an edge at {prefix + name!r} must name one of its {what}, {names}")
        return found[0]

    for (source, target), count in Counter(_edges(outer, where)).items():
        if count > 1:
            raise ValueError(f"{where} has the edge from {source!r} to {target!r} more than once")
        graph.add_edge(attached(source, leaving=True), attached(target, leaving=False))
    return ports["Input"], ports["Output"]


def _edges(fields: Fields, where: str) -> list[tuple[str, str]]:
    edges = np.array(fields.get("edges"), dtype=object)
    if edges.size and edges.shape[1:] != (2,):
        raise ValueError(f"{where} has no list of edges")
    names = [
        each.decode(errors="replace") if isinstance(each, bytes) else str(each)
        for each in edges.flat
    ]
    return list(zip(names[::2], names[1::2], strict=True))
