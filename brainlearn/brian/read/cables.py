"""A SpatialNeuron's step of the cable equation, as one solve over its tree.

Brian2 solves each section, and then the junctions between them. That is the same system. Here it is
multiplied by Ri, so that the tree holds nothing but geometry and all else can differ between calls.
"""

from collections.abc import Container, Mapping

import numpy as np
from brian2 import BrianObject, SpatialNeuron, um

from brainlearn.brian.read.catalogue import Catalogue, parent_of
from brainlearn.brian.read.runners import RunnerCode
from brainlearn.errors import UnsupportedError
from brainlearn.ir import ELEMENT, DType, Expr, Kind, Name, Store, Tree, from_the_centre, solve

_HALVES = "r_length_1", "r_length_2"  # each half's conductance, times Ri
_NO_CONDUCTANCE = 1e-29  # in metres: it keeps a cut's resistance finite, and is lost in rounding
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


def _singular(cell: SpatialNeuron) -> np.ndarray:
    """The compartments at which Brian2's solver divides by zero.

    Within a section it copes with a half that has no resistance, or one that conducts nothing.
    """
    sections = cell.flat_morphology
    first, last = sections.starts, sections.ends - 1
    near, far, area = (cell.variables[name].get_value() for name in (*_HALVES, "area"))
    wrong = ~((area > 0) & (near >= 0) & (far >= 0))
    wrong[1:] |= np.isinf(near[1:]) & np.isinf(far[:-1])
    wrong[first] |= np.isinf(near[first])
    onward = np.bincount(sections.morph_parent_i[1:] - 1, near[first[1:]], len(first))
    wrong[last] |= np.isinf(far[last]) | (far[last] + onward == 0)
    return np.flatnonzero(wrong)


def _refuse_singular(cell: SpatialNeuron) -> None:
    if not len(found := _singular(cell)):
        return
    sections, place = cell.flat_morphology, ""
    if sections.has_coordinates:  # by which to find the line of a file
        end = (getattr(sections, f"end_{axis}")[found[0]] / float(um) for axis in "xyz")
        place = f" The first ends at ({', '.join(f'{each:g}' for each in end)}) um."
    raise UnsupportedError(
        f"its compartments {found[:5].tolist()} have no length or end with no diameter, for which "
        f"Brian2 gives NaN.{place} In an SWC file, remove points that repeat or have a radius of 0."
    )


def _tree(cell: SpatialNeuron, catalogue: Catalogue) -> Tree:
    _refuse_singular(cell)
    size, sections = len(cell), cell.flat_morphology
    near, far = (
        1 / np.maximum(cell.variables[name].get_value(), _NO_CONDUCTANCE) for name in _HALVES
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
    resistances = np.r_[near[children] + ~joined * far[parents], far[forks]]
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
    if not isinstance(cell, SpatialNeuron) or variable not in ("v", "Ic", "Im"):
        return None
    if variable == "v":
        return cell.v_[:]
    return cell.Cm_[:] * _A_SMALL_VOLTAGE / cell.clock.dt_
