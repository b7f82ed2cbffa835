"""Derivatives of expressions and operations, and the surrogates that spikes are given."""

from brainlearn.gradients.adjoint import Adjoint, gradient_of, rewound_arrays, varied_arrays
from brainlearn.gradients.arrivals import fixed_weight, through_rings
from brainlearn.gradients.derivative import (
    backpropagate,
    finite_gate,
    harmless_unless,
    has_poles,
    influenced,
    may_be_set_infinite,
    values_only,
    zero_with_slope,
)
from brainlearn.gradients.dwelling import with_dwelling
from brainlearn.gradients.influence import is_threshold, sources_of, upstream, variables_in
from brainlearn.gradients.sampling import sample_silent_neurons
from brainlearn.gradients.surrogates import Surrogate, arctan, distance_of, fast_sigmoid, triangle
from brainlearn.gradients.tangents import tangent_name, with_tangents
from brainlearn.gradients.thresholds import GradientChoices, with_surrogates
from brainlearn.gradients.upstroke import bypass_upstrokes

__all__ = [
    "Adjoint",
    "GradientChoices",
    "Surrogate",
    "arctan",
    "backpropagate",
    "bypass_upstrokes",
    "distance_of",
    "fast_sigmoid",
    "finite_gate",
    "fixed_weight",
    "gradient_of",
    "harmless_unless",
    "has_poles",
    "influenced",
    "is_threshold",
    "may_be_set_infinite",
    "rewound_arrays",
    "sample_silent_neurons",
    "sources_of",
    "tangent_name",
    "through_rings",
    "triangle",
    "upstream",
    "values_only",
    "variables_in",
    "varied_arrays",
    "with_dwelling",
    "with_surrogates",
    "with_tangents",
    "zero_with_slope",
]
