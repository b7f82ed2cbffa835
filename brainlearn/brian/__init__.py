"""Everything that touches Brian2's internals: reading, syncing and simulating networks."""

from brainlearn.brian.cells import (
    check_single_cell,
    copies_of,
    is_integrated,
    names_used_by,
    stored_names,
)
from brainlearn.brian.equation_files import load_equations
from brainlearn.brian.logs import mark_as_used
from brainlearn.brian.read import (
    Choices,
    Reading,
    as_list,
    callers_namespace,
    refuse_overlap,
    spike_train_of,
)
from brainlearn.brian.rewrite import function
from brainlearn.brian.script import ScriptError, capture_script
from brainlearn.brian.simulate import (
    Batch,
    Recording,
    Spikes,
    changing_arrays,
    check_simulator,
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
    "ScriptError",
    "Spikes",
    "array_name",
    "as_list",
    "callers_namespace",
    "capture_script",
    "changing_arrays",
    "check_simulator",
    "check_single_cell",
    "copies_of",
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
    "run_batch",
    "scratch_folder",
    "spike_train_of",
    "stored_names",
    "watcher",
    "write_arrays",
    "write_values",
]
