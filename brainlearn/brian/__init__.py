"""Everything that touches Brian2's internals: reading, syncing and simulating networks."""

from brainlearn.brian.cells import (
    check_single_cell,
    copies_of,
    is_integrated,
    names_used_by,
    stored_names,
)
from brainlearn.brian.equation_files import load_equations
from brainlearn.brian.fork import results_of
from brainlearn.brian.logs import mark_as_used
from brainlearn.brian.python import Stimuli
from brainlearn.brian.read import (
    Choices,
    Reading,
    as_list,
    callers_namespace,
    refuse_overlap,
    spike_train_of,
    where_numpy_differs,
)
from brainlearn.brian.rewrite import function
from brainlearn.brian.script import Run, ScriptError, capture, runs_of_script
from brainlearn.brian.simulate import (
    Batch,
    Recording,
    Spikes,
    advance,
    changing_arrays,
    check_simulator,
    default_simulator,
    dimensions_of,
    events_of,
    members_of,
    noise_streams,
    recorded_element,
    run_batch,
    scratch_folder,
    watcher,
    write_arrays,
)
from brainlearn.brian.sync import (
    Counterpart,
    Origin,
    array_name,
    hide_entries,
    nameless_places,
    origin_of,
    write_values,
)

__all__ = [
    "Batch",
    "Choices",
    "Counterpart",
    "Origin",
    "Reading",
    "Recording",
    "Run",
    "ScriptError",
    "Spikes",
    "Stimuli",
    "advance",
    "array_name",
    "as_list",
    "callers_namespace",
    "capture",
    "changing_arrays",
    "check_simulator",
    "check_single_cell",
    "copies_of",
    "default_simulator",
    "dimensions_of",
    "events_of",
    "function",
    "hide_entries",
    "is_integrated",
    "load_equations",
    "mark_as_used",
    "members_of",
    "nameless_places",
    "names_used_by",
    "noise_streams",
    "origin_of",
    "recorded_element",
    "refuse_overlap",
    "results_of",
    "run_batch",
    "runs_of_script",
    "scratch_folder",
    "spike_train_of",
    "stored_names",
    "watcher",
    "where_numpy_differs",
    "write_arrays",
    "write_values",
]
