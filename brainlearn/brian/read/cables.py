"""A SpatialNeuron's step of the cable equation, as one solve over its tree.

Brian2 solves each section, and then the junctions between them. That is the same system. Here it is
multiplied by Ri, so that the tree holds nothing but geometry and all else can differ between calls.
"""

from collections.abc import Container, Mapping

import numpy as np
from brian2 import BrianObject, SpatialNeuron

from brainlearn.brian.read.catalogue import Catalogue, parent_of
from brainlearn.brian.read.runners import RunnerCode
from brainlearn.errors import UnsupportedError
from brainlearn.ir import ELEMENT, DType, Expr, Kind, Name, Store, Tree, from_the_centre, solve

_HALVES = "r_length_1", "r_length_2"  # each half's conductance, times Ri
_A_SMALL_VOLTAGE = 1e-4


def membrane_current(code: RunnerCode, catalogue: Catalogue, found: Mapping[str, Expr]) -> Expr:
    """``found`` has what the runner's statements have computed."""
    return found["_I0"] - found["_gtot"] * catalogue.value(code, "v")


def cable_stores(
    code: RunnerCode, catalogue: Catalogue, found: Mapping[str, Expr], changing: Container[Name]
) -> tuple[Store, ...]:
    cell = code.runner.group
    _refuse_changes(cell, catalogue, changing)
    voltage, capacitive, area, resistivity = (
        catalogue.value(code, name) for name in ("v", "Ic", "area", "Ri")
    )
    capacity = catalogue.value(code, "Cm") / code.runner.clock.dt_
    shunt = (resistivity * area) * (capacity + found["_gtot"])
    current = (resistivity * area) * membrane_current(code, catalogue, found)
    if len(cell) == 1:
        after = voltage + current / shunt
    else:
        after = solve(_tree(cell, catalogue), shunt, voltage, current)
    return (
        Store(voltage.array, ELEMENT, after),
        Store(capacitive.array, ELEMENT, capacity * (after - voltage)),
    )


def _refuse_changes(cell: SpatialNeuron, catalogue: Catalogue, changing: Container[Name]) -> None:
    for variable in ("Cm", "Ri", "area", *_HALVES):
        name = catalogue.name_of(cell.variables[variable])
        if name in catalogue.written:
            raise UnsupportedError(
                f"'{variable}' changes during the run, but Brian2 builds its cable from the value "
                "at the start. Change it between runs."
            )
        if variable in _HALVES and name in changing:
            raise UnsupportedError(
                f"'{variable}' is part of the morphology, which cannot be trained or be an input. "
                "Choose Ri instead."
            )


def _tree(cell: SpatialNeuron, catalogue: Catalogue) -> Tree:
    size, sections = len(cell), cell.flat_morphology
    near, far, area = (cell.variables[name].get_value() for name in (*_HALVES, "area"))
    if len(empty := np.flatnonzero(~np.isfinite(near + far) | (near * far * area <= 0))):
        raise UnsupportedError(
            f"its compartments {empty[:5].tolist()} have no length or no diameter, for which "
            "Brian2 gives NaN. In an SWC file, remove points that repeat or have a radius of 0."
        )
    children = np.arange(1, size)
    parents = children - 1
    parents[sections.starts[1:] - 1] = sections.ends[sections.morph_parent_i[1:] - 1] - 1
    # Several children meet at a junction with no membrane, at the far end of their parent.
    forks = np.flatnonzero(np.bincount(parents) > 1)
    junction_of = np.zeros(size, int)
    junction_of[forks] = size + np.arange(len(forks))
    joined = junction_of[parents] > 0
    ends = (
        np.r_[children, forks],
        np.r_[np.where(joined, junction_of[parents], parents), junction_of[forks]],
    )
    resistances = np.r_[1 / near[children] + ~joined / far[parents], 1 / far[forks]]
    root, nodes, above, edges = from_the_centre(np.array(ends))
    tables = {"nodes": nodes.copy(), "parents": above, "resistances": resistances[edges]}
    arrays = (
        catalogue.add(
            Name(cell.name, label, Kind.COEFFICIENT, "tree"),
            values,
            DType.WIDE if values.dtype.kind == "f" else DType.INT,
        )
        for label, values in tables.items()
    )
    return Tree(size, root, *arrays)


def size_of_terms(obj: BrianObject, variable: str) -> np.ndarray | None:
    """A cell's currents follow from differences of its voltage, and are only as exact as that."""
    cell = parent_of(getattr(obj, "source", obj))
    if not isinstance(cell, SpatialNeuron) or variable not in ("Ic", "Im"):
        return None
    return cell.Cm_[:] * _A_SMALL_VOLTAGE / cell.clock.dt_
