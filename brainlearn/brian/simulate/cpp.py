"""Run trials on ``cpp_standalone``: one build, which loads the network once and forks per trial."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from brian2 import TimedArray, get_device, prefs
from brian2.codegen.generators.cpp_generator import c_data_type
from brian2.core.variables import DynamicArrayVariable, Variable

from brainlearn.brian.simulate.files import CPP_SUPPORT, write_arrays
from brainlearn.brian.simulate.setup import Setup
from brainlearn.brian.simulate.standalone import (
    as_one_unit,
    make,
    move_to_device,
    refreshing_macro,
    waiting_synapses,
)

# A child starts from the loaded network, so nothing can carry over from one trial to the next.
_BEFORE_TRIAL = """
FILE* _inputs = brainlearn_files::open_file(argv[1], "rb");
FILE* _results = brainlearn_files::open_file(argv[2], "wb");
for (long _trial = atol(argv[3]); ; _trial--) {{
    if (!_trial) _exit(0);
    int32_t _seed;
    brainlearn_files::read_array(_inputs, &_seed);
    {read}
    BRAINLEARN_REFRESH_CABLES
    const pid_t _child = fork();
    brainlearn_files::check(_child >= 0, "starting a trial");
    if (!_child) {{
        _random_generators[0].seed((uint32_t)_seed);
        break;
    }}
    int _status;
    brainlearn_files::check(waitpid(_child, &_status, 0) == _child, "waiting for a trial");
    if (WIFSIGNALED(_status)) puts(strsignal(WTERMSIG(_status)));
    if (_status) return 1;
}}
"""
_AFTER_TRIAL = """
{write}
brainlearn_files::check(!fflush(_results) && !ferror(_results), "writing a trial's results");
_exit(0);
"""


def check_available(simulator: str) -> None:
    tools = [*shlex.split(os.environ.get("CXX", "c++"))[:1]]
    if simulator != "cython":
        tools += shlex.split(prefs.devices.cpp_standalone.make_cmd_unix)[:1]
    if missing := [tool for tool in tools if shutil.which(tool) is None]:
        raise RuntimeError(
            f"{simulator} needs {' and '.join(missing)}, which cannot be found. Install a C++ "
            "compiler (apt install build-essential, or xcode-select --install), or use numpy."
        )


def run_trials(setup: Setup, folder: Path) -> Sequence[Path]:
    _generate(setup, folder)
    _compile(folder)
    running = {}
    for trials in setup.batch.shares():
        inputs, results = f"inputs_{trials.start}", f"results_{trials.start}"
        with (folder / inputs).open("wb") as file:
            for trial in trials:
                rows = (feed.row(trial) for feed in setup.feeds)
                write_arrays(file, [setup.batch.keys[trial, :1], *rows])
        running[folder / results] = subprocess.Popen(
            ["./main", inputs, results, str(len(trials))],
            cwd=folder,
            env=os.environ | get_device().run_environment_variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    outputs = [(process.communicate()[0], process.returncode) for process in running.values()]
    for output, status in outputs:
        if status:
            raise RuntimeError(f"cpp_standalone ended with status {status}: {output.strip()}")
    return list(running)


def _generate(setup: Setup, folder: Path) -> None:
    prefs.devices.cpp_standalone.openmp_threads = 0  # trials run side by side instead
    net, waiting = setup.net, waiting_synapses(setup.net)
    values = move_to_device(net, "cpp_standalone")
    device = get_device()
    device.headers += ['"brainlearn_files.h"', "<sys/wait.h>"]
    device.run_args_applied = True

    arrays = {var: array for var, array in values.items() if array.size and array.ndim == 1}
    load = ['FILE* _start = brainlearn_files::open_file("start", "rb");']
    load += [_read("_start", variable) for variable in arrays]
    device.insert_code("main", "\n".join([*load, f"{net.name}.t = {float(net.t_)!r};"]))
    # Here a queue advances before it is read, and on the runtime device afterwards.
    queues = []
    for name, bins in waiting.items():
        queues.append(f"{name}.queue[0]->expand({len(bins) + 1});")
        for step in range(1, len(bins) + 1):
            queues.append(f"brainlearn_files::read_vector(_start, {name}.queue[0]->queue[{step}]);")
    with (folder / "start").open("wb") as file:
        write_arrays(file, [*arrays.values(), *(due for bins in waiting.values() for due in bins)])

    read = "\n".join(_read("_inputs", feed.target, feed.start) for feed in setup.feeds)
    write = "\n".join(_write(variable, values[variable]) for variable in setup.outputs.values())
    device.insert_code("before_network_run", "\n".join([*queues, _BEFORE_TRIAL.format(read=read)]))
    device.insert_code("after_network_run", _AFTER_TRIAL.format(write=write))
    setup.run()
    device.build(str(folder), compile=False, run=False)
    (folder / "brainlearn_files.h").write_text(CPP_SUPPORT + refreshing_macro(setup.cables))


def _read(file: str, target: Any, start: int = 0) -> str:
    if isinstance(target, TimedArray):
        name = f"{target.name}_values"
        get_device().static_arrays[name] = target.values  # even if no active object calls it
        return f"brainlearn_files::read_array({file}, {name});"
    name = get_device().get_array_name(target, access_data=False)
    if isinstance(target, DynamicArrayVariable):
        return f"brainlearn_files::read_vector({file}, {name});"
    return f"brainlearn_files::read_array({file}, {name} + {start});"


def _write(variable: Variable, initial: np.ndarray) -> str:
    device = get_device()
    name = device.get_array_name(variable, access_data=False)
    if initial.ndim == 2:
        times = device.get_array_name(variable.owner.variables["t"], access_data=False)
        shape, kind = f"{times}.size(), {initial.shape[1]}", c_data_type(variable.dtype)
        return f"brainlearn_files::write_table<{kind}>(_results, {name}, {shape});"
    if isinstance(variable, DynamicArrayVariable):
        return f"brainlearn_files::write_vector(_results, {name});"
    return f"brainlearn_files::write_array(_results, {name}, {initial.nbytes});"


def _compile(folder: Path) -> None:
    """Build with Brian2's own makefile and flags, but read the standard headers only once."""
    with (folder / "makefile").open("a") as makefile:
        makefile.write("\nwhole.o: CXXFLAGS += -fwhole-program\n")
    together = as_one_unit(folder, "whole.cpp")
    make("cpp_standalone", folder, together, prefs.devices.cpp_standalone.extra_make_args_unix)
