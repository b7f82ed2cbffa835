"""What each runner touches: through its statements, and through its template besides."""

from collections.abc import Iterable

from brian2.core.variables import ArrayVariable, Variable
from brian2.utils.stringtools import get_identifiers

from brainlearn.brian.read.runners import RunnerCode
from brainlearn.ir import Footprint


def event_variable(code: RunnerCode) -> ArrayVariable | None:
    """The events that a runner finds, or acts on."""
    runner = code.runner
    if runner.template in ("threshold", "reset", "spikemonitor"):
        return runner.template_kwds["eventspace_variable"]
    if runner.template == "synapses":
        return runner.variables[runner.eventspace_name]
    if runner.template in ("spikegenerator", "ratemonitor"):
        return code.variables["_spikespace"]
    return None


def finds_events(code: RunnerCode) -> bool:
    return code.runner.template in ("threshold", "spikegenerator")


def refractory_variables(code: RunnerCode) -> list[ArrayVariable]:
    """The flag that a threshold clears and the time that it sets, if its group has those."""
    if code.runner.template != "threshold" or not code.runner.template_kwds["_uses_refractory"]:
        return []
    return [code.variables[name] for name in ("not_refractory", "lastspike")]


def footprint_of(code: RunnerCode) -> Footprint[ArrayVariable]:
    runner, known = code.runner, code.variables
    reads: list[Variable | None] = []
    adds: list[Variable | None] = []
    writes = refractory_variables(code)
    for statement in (*code.scalar, *code.vector):
        target = known.get(statement.var)
        reads += map(known.get, get_identifiers(str(statement.expr)))
        (adds if statement.op in ("+=", "-=") else writes).append(target)
        if runner.template != "reset":
            reads.append(getattr(target, "conditional_write", None))
    (writes if finds_events(code) else reads).append(event_variable(code))
    if runner.template == "summed_variable":
        writes.append(runner.target_var)
    if runner.template == "spatialstateupdate":
        reads += (known[name] for name in ("v", "Cm", "Ri", "area"))
        writes += [known["v"], known["Ic"]]
    return Footprint.of(*map(_stored, (reads, writes, adds)))


def _stored(variables: Iterable[Variable | None]) -> list[ArrayVariable]:
    return [variable for variable in variables if isinstance(variable, ArrayVariable)]
