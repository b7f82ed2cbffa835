"""The mirror: a Program as a ``torch.nn.Module``."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from brian2 import Network, Quantity
from torch import Tensor, nn

from brainlearn.brian import (
    Convolutions,
    Counterpart,
    Kernel,
    Origin,
    array_name,
    callers_namespace,
    origin_of,
    write_values,
)
from brainlearn.host import on_host
from brainlearn.ir import Name, Program, Schedule, Selection
from brainlearn.model.calibration import calibrate
from brainlearn.model.clocked_spikes import plain
from brainlearn.model.dead_values import warn_of_dead_values
from brainlearn.model.engine import Arguments, Engine
from brainlearn.model.inputs import batch_size, check_tensors, noise_keys, schedule_of
from brainlearn.model.results import Result, State
from brainlearn.model.torch_modes import (
    hide_quantities,
    outside_transforms,
    own_modes,
    transforms_are_active,
    untraced,
)
from brainlearn.model.trainable import TrainedValue
from brainlearn.model.transforms import run_transformable

Rewrite = Callable[[Program], Program]


class Mirror(nn.Module):
    """A Brian2 network in PyTorch. Make one with `brainlearn.mirror`.

    Attributes
    ----------
    program
        The network as plain, printable data.
    trained
        One `TrainedValue` for each entry of ``train``, in order.
    """

    _anchor: Tensor

    def __init__(
        self,
        program: Program,
        trained: Sequence[TrainedValue],
        dtype: torch.dtype,
        backend: str,
        origin: Origin,
    ) -> None:
        super().__init__()
        hide_quantities()
        self.program, self._backend_name = program, backend
        self.origin = origin
        self._aliases: dict[str, str] = {}
        self._was_differentiated = False
        self.trained: Sequence[TrainedValue] = nn.ModuleList(trained)  # type: ignore[assignment]
        # Follows .to(), even if nothing is trained.
        self.register_buffer("_anchor", torch.zeros(0, dtype=dtype, device="cpu"), persistent=False)
        self._engines: dict[tuple[torch.dtype, torch.device, Rewrite | None], Engine] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_engines": {}}

    @property
    def dtype(self) -> torch.dtype:
        return self._anchor.dtype

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    @property
    def backend(self) -> str:
        """The back end that runs the model where it is now: ``torch``, ``cpp`` or ``cuda``."""
        return self._engine().backend.name

    def replace_program(self, program: Program) -> None:
        """Run ``program`` from now on. It must have the same inputs and trained arrays."""
        self.program, self._engines = program, {}

    def variant(
        self, program: Program, dtype: torch.dtype, trained: Sequence[TrainedValue] | None = None
    ) -> "Mirror":
        """A module that runs another form of the program, on these very parameters or some."""
        trained = self.trained if trained is None else trained
        other = Mirror(program, trained, dtype, self._backend_name, self.origin)
        other._aliases = self._aliases
        other._anchor, other._was_differentiated = other._anchor.to(self.device), True
        return other

    @on_host()
    def value(self, item: Any) -> Quantity:
        """The present value of an entry of ``train``, with units: what is simulated and synced.

        ``item`` is the variable (``S.w``), its name (``"tau_e"``) or its position in ``train``.
        """
        value = self.trained[item if isinstance(item, int) else self._position_of(item)]
        values = _in_si(value)
        if (constant := self.origin.constants.get(value.selection.arrays[0])) is not None:
            values = values.reshape(constant.values.shape)
        return value.quantity(values)

    def _position_of(self, item: Any) -> int:
        name = item if isinstance(item, str) else array_name(item)
        owner, dot, rest = name.partition(".")
        names = [name, self._aliases.get(owner, owner) + dot + rest, f"{owner}_pre{dot}{rest}"]
        if not isinstance(item, str) and (own := self._aliases.get(str(item.variable.owner.id))):
            names = [own + dot + rest, f"{own}_pre{dot}{rest}"]
        known = [value.selection for value in self.trained]
        found = [place for place, each in enumerate(known) if each.name in names] or [
            place for place, each in enumerate(known) if not {*names}.isdisjoint(each.arrays)
        ]
        if len(found) != 1:
            raise KeyError(f"'{name}' is not one of the trained {[each.name for each in known]}")
        return found[0]

    def to_brian(self, net: Network, namespace: Mapping[str, Any] | None = None) -> None:
        """Write the trained values into a network: the one that was mirrored, or a rebuilt one.

        Like an assignment, this leaves snapshots alone: ``store`` again if ``restore`` is to keep
        the values. A constant hides the entry of its name in each group that uses it.

        Parameters
        ----------
        namespace
            Where names resolve, as in ``run``. By default, around this call. A name that is not
            there means what it did when the network was mirrored.

        Raises
        ------
        ValueError
            If the structure or schedule differs, or Brian2 would turn the values into NaN.
            Nothing is written then.
        """
        network = Counterpart(self.origin, net, callers_namespace(namespace))
        network.require_same_structure(value.selection for value in self.trained)
        write_values(network, [(value.selection, _in_si(value)) for value in self.trained])
        # Its automatic names may be those of other objects here, so results go by identity.
        objects = network.reading.catalogue.objects
        self._aliases |= {str(objects[theirs].id): ours for ours, theirs in network.names.items()}

    def from_brian(self, net: Network, namespace: Mapping[str, Any] | None = None) -> None:
        """Mirror a network's present values and state, trained or not, keeping the parameters.

        An optimiser that holds the parameters stays valid. The checks, and ``namespace``, are
        those of `to_brian`. If one fails, the model is left as it was.
        """
        network = Counterpart(self.origin, net, callers_namespace(namespace))
        network.require_same_structure(self._selections())
        selections = [network.selection(value.selection) for value in self.trained]
        values = [
            _as_held(value, network.values(selection))
            for value, selection in zip(self.trained, selections, strict=True)
        ]
        for value, new in zip(self.trained, values, strict=True):
            value.check(new)
        choices = network.choices()
        inputs = [network.input(given) for given in self.program.inputs]
        program = Convolutions(network.reading).noted_in(network.reading.program(inputs, choices))
        self.origin = origin_of(network.reading, choices)
        earlier = {old: network.names.get(name, name) for old, name in self._aliases.items()}
        renamed = earlier | network.names
        taken = network.structure.parts
        self._aliases = {old: name for old, name in renamed.items() if old not in taken}
        self.replace_program(program)
        for value, selection, new in zip(self.trained, selections, values, strict=True):
            value.selection = selection
            value.assign(new)

    def calibrate(self, *tensors: Tensor, rate: Any, **options: Any) -> dict[str, Quantity]:
        """Rescale the trained weights so that each group fires at ``rate`` on these inputs.

        See `brainlearn.model.calibration.calibrate`.
        """
        return calibrate(self, *tensors, rate=rate, **options)

    def _fingerprint(self) -> Tensor:
        digest = self.origin.fingerprint(value.selection for value in self.trained)
        # As floats, so that it survives when state dictionaries are averaged.
        return torch.tensor([*digest], dtype=torch.float32, device="cpu")

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}structure"] = self._fingerprint()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        # torch passes a copy of the user's dictionary, and loads the parameters after this.
        saved = state_dict.pop(f"{prefix}structure", None)
        if saved is not None and saved.float().round().tolist() != self._fingerprint().tolist():
            raise ValueError(
                "these weights belong to another network: its structure (sizes, equations, "
                "connectivity, delays or schedule), or what is trained, differs from this model's"
            )
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _selections(self) -> list[Selection]:
        """What is trained or an input, and so differs between calls."""
        given = [each.selection for each in self.program.inputs]
        return [value.selection for value in self.trained] + given

    def _engine(self, dtype: torch.dtype | None = None, rewrite: Rewrite | None = None) -> Engine:
        if self.dtype not in (torch.float32, torch.float64):
            raise TypeError(f"a mirror runs in float32 or float64, not {self.dtype}")
        key = dtype or self.dtype, self.device, rewrite
        if key not in self._engines:
            program = rewrite(self.program) if rewrite else self.program
            with outside_transforms(), own_modes(self.device):
                self._engines[key] = Engine(
                    program, self.trained, self._backend_name, *key[:2], self.origin.stimuli
                )
        return self._engines[key]

    @untraced
    def forward(
        self,
        *tensors: Tensor,
        duration: Quantity | None = None,
        trials: int | None = None,
        state: State | None = None,
        seed: int | Sequence[int] | None = None,
    ) -> Result:
        """Run a batch of trials, each from the state that the network had when it was mirrored.

        Parameters
        ----------
        tensors
            One for each of ``inputs``, in SI units.
        duration
            A Brian2 time. By default, the length of the inputs.
        trials
            The batch size, if there are no inputs.
        state
            An earlier result's ``state``, to go on from it.
        seed
            Fixes the noise: one number, or one for each trial. By default torch draws it. It
            also fixes a sampled gradient, which without noise follows ``torch.initial_seed()``.
        """
        schedule, trials, keys, seed = self.checked(tensors, duration, trials, state, seed)
        carried = {} if state is None else self._engine().carried(state)
        return self.run_checked(tensors, schedule, trials, keys, carried, seed)

    def checked(
        self,
        tensors: Sequence[Tensor],
        duration: Quantity | None,
        trials: int | None,
        state: State | None,
        seed: Any,
    ) -> tuple[Schedule, int, np.ndarray | None, Any]:
        """A call's schedule, its number of trials, the keys of their noise, and its seed."""
        program = self.program
        on_gpu = self.device.type == "cuda" or self._backend_name == "cuda"
        late = transforms_are_active() or (on_gpu and self._engine().checks_late)
        check_tensors(program.inputs, tensors, values=not late)
        if not isinstance(state, State | None):
            raise TypeError(f"state takes an earlier result's .state, not {type(state).__name__}")
        carried = {} if state is None else self._engine().carried(state)
        trials = batch_size([*tensors, *carried.values()], trials)
        start_time = program.start_time if state is None else state.time
        schedule = schedule_of(program.inputs, program.clocks, tensors, start_time, duration)
        if seed is None and state is not None:
            seed = state.seed
        elif seed is None and program.is_random:
            drawn = torch.randint(2**62, (), device="cpu")
            seed = drawn if transforms_are_active() else int(drawn)
        if isinstance(seed, Tensor) and transforms_are_active():
            return schedule, trials, None, seed  # vmap may hold several, which are read later
        if seed is None and not program.is_random:
            return schedule, trials, None, None
        return schedule, trials, noise_keys(0 if seed is None else seed, trials), seed

    def run_checked(
        self,
        tensors: Sequence[Tensor],
        schedule: Schedule,
        trials: int,
        keys: np.ndarray | None,
        carried: Mapping[Name, Tensor] | None = None,
        seed: Any = None,
    ) -> Result:
        """`forward`, once its arguments are checked. ``keys`` gives each trial's noise."""
        tensors = [*map(plain, tensors)]
        for given, tensor in zip(self.program.inputs, tensors, strict=True):
            if tensor.device != self.device:
                raise ValueError(
                    f"the input for '{given.selection.name}' is on {tensor.device}, but the model "
                    f"is on {self.device}"
                )

        @untraced
        def run(rewrite: Rewrite | None = None) -> Result:
            with own_modes(self.device):
                values = [value.supplier() for value in self.trained]
                arguments = Arguments(values, tensors, carried or {}, schedule, trials, keys)
                wider = partial(self._engine, torch.float64, rewrite)
                return run_transformable(self._engine(rewrite=rewrite), arguments, seed, wider)

        if torch.is_grad_enabled() and not self._was_differentiated:
            self._was_differentiated = True
            warn_of_dead_values(self.program, self.trained)
        result = run()
        result.aliases, result.again = self._aliases, torch.no_grad()(run)
        return result

    def extra_repr(self) -> str:
        inputs = [given.selection.name for given in self.program.inputs]
        return f"objects={[*self.program.members]}, inputs={inputs}, dtype={self.dtype}"


def _in_si(value: TrainedValue) -> np.ndarray:
    with torch.no_grad():
        return value.spread(value()).cpu().numpy().copy()


def _as_held(value: TrainedValue, values: np.ndarray) -> np.ndarray:
    """The inverse of ``spread``."""
    if value.entries is None:
        return values
    entries, kernel = value.entries.cpu().numpy(), value().detach().cpu().numpy().copy()
    kernel[entries] = Kernel(kernel.shape, entries).of(values, value.selection.name)[entries]
    return kernel
