"""Run trials on brian2cuda's ``cuda_standalone``: one build, which runs them one after another.

A process takes about a second to reach the GPU and cannot fork afterwards. So before each trial the
program puts back whatever the last one changed.
"""

import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from brian2 import (
    PopulationRateMonitor,
    SpikeGeneratorGroup,
    Synapses,
    TimedArray,
    get_device,
)
from brian2.core.variables import DynamicArrayVariable, Variable

from brainlearn.brian.read import event_of
from brainlearn.brian.simulate.cuda import workarounds
from brainlearn.brian.simulate.cuda.tools import load_brian2cuda
from brainlearn.brian.simulate.files import CPP_SUPPORT, write_arrays
from brainlearn.brian.simulate.setup import Setup
from brainlearn.brian.simulate.standalone import as_one_unit, make, move_to_device, refreshing_macro

# brian2cuda keeps each array twice: `name` on the host and `devname` on the GPU.
_CUDA_SUPPORT = """
#include <functional>

namespace brainlearn_files {
template <class T> static void upload(const T* host, T* gpu, size_t size) {
    CUDA_SAFE_CALL(cudaMemcpy(gpu, host, size * sizeof(T), cudaMemcpyHostToDevice));
}
// An array of events has a copy on the GPU for each step of delay.
template <class T> static void upload(const T* host, thrust::host_vector<T*>& ring, size_t size) {
    for (T* gpu : ring) upload(host, gpu, size);
}
template <class T, class Gpu>
static std::function<void()> restorer(T* host, Gpu& gpu, size_t size) {
    return [start = std::vector<T>(host, host + size), host, &gpu] {
        std::copy(start.begin(), start.end(), host);
        upload(host, gpu, start.size());
    };
}
template <class Host, class Gpu> static std::function<void()> restorer(Host& host, Gpu& gpu) {
    return [start = host, &host, &gpu] { gpu = host = start; };
}
template <class T> static void read_to_gpu(FILE* file, T* host, T* gpu) {
    const int64_t length = next_length(file);
    read_bytes(file, host, length);
    upload(host, gpu, length / sizeof(T));
}
template <class T> static void write_from_gpu(FILE* file, const T* gpu, size_t size) {
    std::vector<char> bytes(size * sizeof(T));
    CUDA_SAFE_CALL(cudaMemcpy(bytes.data(), gpu, bytes.size(), cudaMemcpyDeviceToHost));
    write_vector(file, bytes);
}
template <class T> static void write_columns(FILE* file, thrust::device_vector<T>* gpu, int count) {
    std::vector<thrust::host_vector<T>> columns(gpu, gpu + count);
    auto table = [&](int row, int column) { return columns[column][row]; };
    write_table<T>(file, table, count ? columns[0].size() : 0, count);
}
}
"""
_BEFORE_TRIAL = """
using namespace brainlearn_files;
FILE* _inputs = open_file("inputs", "rb");
FILE* _results = open_file("trials", "ab");
const std::vector<std::function<void()>> _restorers = {{{restorers}}};
for (long _trial = atol(argv[1]); _trial--;) {{
for (const auto& _restore : _restorers) _restore();
{read}
BRAINLEARN_REFRESH_CABLES
{net}.t = {start!r};
"""
_AFTER_TRIAL = """
{write}
}}
check(!fflush(_results) && !ferror(_results), "writing a trial's results");
_exit(0);
"""


def run_cuda_trials(setup: Setup, folder: Path) -> Sequence[Path]:
    workarounds.refuse_unsupported(setup)
    alone = workarounds.needs_a_process_for_each_trial(setup.net)
    fed = {id(feed.target): feed.current().copy() for feed in setup.feeds}
    load_brian2cuda()
    _build(setup, folder)
    trials = range(len(setup.batch.keys))
    for share in [[trial] for trial in trials] if alone else [trials]:
        with (folder / "inputs").open("wb") as file:
            for trial in share:
                for feed in setup.feeds:
                    feed.write(fed[id(feed.target)], trial)
                    write_arrays(file, [fed[id(feed.target)]])
        _launch(folder, len(share))
    return [folder / "trials"]


def _build(setup: Setup, folder: Path) -> None:
    net, start = setup.net, float(setup.net.t_)
    connected = {obj: _repeats(obj) for obj in net.sorted_objects if isinstance(obj, Synapses)}
    workarounds.patch_objects(net)
    values = move_to_device(net, "cuda_standalone")
    device = get_device()
    device.headers += ['"brainlearn_files.h"']
    device.run_args_applied = True
    for variable, array in values.items():
        if event_of(variable):
            device.insert_code("before_network_run", _last_events(variable, array))
        elif array.size and array.ndim == 1:
            if isinstance(variable, DynamicArrayVariable):
                device.resize(variable, len(array))
            device.fill_with_array(variable, array)
            device.array_cache[variable] = array
    for synapses, repeats in connected.items():
        device.insert_code("main", _as_after_connect(synapses, repeats))

    restorers = ", ".join(_restorers(values))
    read = "\n".join(_read(feed.target) for feed in setup.feeds)
    write = "\n".join(_write(variable, values[variable]) for variable in setup.outputs.values())
    before = _BEFORE_TRIAL.format(restorers=restorers, read=read, net=net.name, start=start)
    device.insert_code("before_network_run", before)
    device.insert_code("after_network_run", _AFTER_TRIAL.format(write=write))
    setup.run()
    support = CPP_SUPPORT + _CUDA_SUPPORT + refreshing_macro(setup.cables)
    (folder / "brainlearn_files.h").write_text(support)
    device.build(str(folder), compile=False, run=False)
    workarounds.patch_sources(net, folder)
    make("cuda_standalone", folder, as_one_unit(folder, "whole.cu"), ["-j"])


def _repeats(synapses: Synapses) -> bool:
    pairs = [synapses.variables[name].get_value() for name in ("_synaptic_pre", "_synaptic_post")]
    return len(np.unique(pairs[0].astype(np.int64) << 32 | pairs[1])) < len(synapses)


def _as_after_connect(synapses: Synapses, repeats: bool) -> str:
    """brian2cuda copies these arrays to the GPU in ``connect``, and never when they are set."""
    arrays = filter(None, ["_synaptic_pre", "_synaptic_post", synapses.multisynaptic_index])
    copies = [f"dev{name} = {name};" for name in (_name(synapses.variables[a]) for a in arrays)]
    return "\n".join([*copies, f"{synapses.name}_multiple_pre_post = {str(repeats).lower()};"])


def _name(variable: Variable) -> str:
    return get_device().get_array_name(variable, access_data=False)


def _last_events(variable: Variable, space: np.ndarray) -> str:
    """An event space holds the last step's events, and their number at its end."""
    count = space[-1]
    lines = [f"{_name(variable)}[{k}] = {space[k]};" for k in (*range(count), len(space) - 1)]
    if count and isinstance(variable.owner, SpikeGeneratorGroup):  # which steps past them again
        lines.append(f"{_name(variable.owner.variables['_lastindex'])}[0] -= {count};")
    return "\n".join(lines)


def _restorers(values: Mapping[Any, np.ndarray]) -> Iterator[str]:
    for variable, array in values.items():
        name = _name(variable)
        if variable.constant or variable.name == "delay" or array.ndim > 1:
            continue
        if not isinstance(variable, DynamicArrayVariable):
            yield f"restorer({name}, dev{name}, {len(array)})"
        elif not isinstance(variable.owner, PopulationRateMonitor):  # which is sized only once
            yield f"restorer({name}, dev{name})"


def _read(target: Any) -> str:
    if isinstance(target, TimedArray):
        name = f"{target.name}_values"
        get_device().static_arrays[name] = target.values  # even if no active object calls it
    else:
        name = _name(target)
    return f"read_to_gpu(_inputs, &{name}[0], thrust::raw_pointer_cast(&dev{name}[0]));"


def _write(variable: Variable, initial: np.ndarray) -> str:
    name = _name(variable)
    if initial.ndim == 2:
        return f"write_columns(_results, {name}, {initial.shape[1]});"
    if isinstance(variable, DynamicArrayVariable):
        return f"write_from_gpu(_results, dev{name}.data().get(), dev{name}.size());"
    return f"write_from_gpu(_results, dev{name}, {len(initial)});"


def _launch(folder: Path, trials: int) -> None:
    done = subprocess.run(["./main", str(trials)], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        said = (done.stdout + done.stderr).strip()[-3000:]
        raise RuntimeError(f"cuda_standalone ended with status {done.returncode}: {said}")
