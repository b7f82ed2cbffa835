"""The teacher, a Mamdani controller from scikit-fuzzy, and a plant for it to control."""

from collections.abc import Callable
from itertools import product

import numpy as np

# The largest control: the centroid of the outermost output set.
LIMIT = 1.0
CONTROL_PERIOD = 0.05  # seconds

_TERMS = ("negative large", "negative small", "zero", "positive small", "positive large")
_LOOP_STEPS = 80
_FORCE, _DRAG = 8.0, 2.0  # of the plant, per unit of mass
_RATE_SCALE = 0.25  # seconds: turns the error's rate into the controller's second input

# From (points, 2), the error and its rate in [-1, 1], to (points,).
Controller = Callable[[np.ndarray], np.ndarray]


def teacher() -> Controller:
    """Five triangular sets for each variable, 25 rules, min-max inference and the centroid."""
    from skfuzzy import control, trimf  # an extra, which a saved run does not need

    error, rate = (control.Antecedent(np.linspace(-1, 1, 5), name) for name in ("error", "rate"))
    action = control.Consequent(np.linspace(-1.5, 1.5, 31) * LIMIT, "action")
    for variable, reach in (error, 1), (rate, 1), (action, LIMIT):
        for term, centre in zip(_TERMS, np.linspace(-1, 1, len(_TERMS)), strict=True):
            variable[term] = trimf(variable.universe, (centre + np.array([-0.5, 0, 0.5])) * reach)
    rules = [
        control.Rule(error[_TERMS[i]] & rate[_TERMS[j]], action[_TERMS[np.clip(i + j - 2, 0, 4)]])
        for i, j in product(range(len(_TERMS)), repeat=2)
    ]
    system = control.ControlSystem(rules)

    def decide(points: np.ndarray) -> np.ndarray:
        simulation = control.ControlSystemSimulation(system, cache=False)
        simulation.inputs({"error": points[:, 0], "rate": points[:, 1]})
        simulation.compute()
        return simulation.output["action"]

    return decide


def step_response(controller: Controller) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Drive a mass with drag, ``x'' = 8*u - 2*x'``, from rest at 0 to 1.

    Returns the position, the controller's inputs and its output at each step.
    """
    position, velocity, steps = 0.0, 0.0, []
    for _ in range(_LOOP_STEPS):
        point = np.clip([1 - position, -velocity * _RATE_SCALE], -1, 1)
        action = float(controller(point[None])[0])
        steps.append((position, point, action))
        velocity += CONTROL_PERIOD * (_FORCE * action - _DRAG * velocity)
        position += CONTROL_PERIOD * velocity
    positions, points, actions = map(np.array, zip(*steps, strict=True))
    return positions, points, actions
