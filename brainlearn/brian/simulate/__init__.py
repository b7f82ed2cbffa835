"""Run batches of trials in Brian2 itself."""

from brainlearn.brian.simulate.advance import advance
from brainlearn.brian.simulate.batches import check_simulator, default_simulator, run_batch
from brainlearn.brian.simulate.files import Recording, scratch_folder, write_arrays
from brainlearn.brian.simulate.results import (
    changing_arrays,
    dimensions_of,
    events_of,
    members_of,
    noise_streams,
    recorded_element,
    watcher,
)
from brainlearn.brian.simulate.setup import Batch, Spikes

__all__ = [
    "Batch",
    "Recording",
    "Spikes",
    "advance",
    "changing_arrays",
    "check_simulator",
    "default_simulator",
    "dimensions_of",
    "events_of",
    "members_of",
    "noise_streams",
    "recorded_element",
    "run_batch",
    "scratch_folder",
    "watcher",
    "write_arrays",
]
