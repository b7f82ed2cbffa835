"""Trained values as formulas of their parameters, for a GPU to work out with their coefficients."""

from brainlearn.ir import ELEMENT, Array, DType, Kind, Name, Role, convert, derived, formula
from brainlearn.model.trainable import TrainedValue

# As TrainedValue does it: exact at the bounds, and where training has not moved the parameter.
_EXACT = "detached(where(start == raw, origin, clip(value, low, high))) + (value - detached(value))"


class Coding:
    """``sources`` names the parameter, the values at the start, and their scale and bounds."""

    def __init__(self, value: TrainedValue) -> None:
        name, size = value.selection.name, len(value.origin)
        self.sources = [name.for_its(Kind.CALL, each) for each in ("raw", "origin", "coding")]
        raw = Array(self.sources[0], size, DType.REAL, Role.SHARED).at(ELEMENT)
        origin = Array(self.sources[1], size, DType.WIDE, Role.SHARED).at(ELEMENT)
        scale, low, high = map(Array(self.sources[2], 3, DType.WIDE, Role.SHARED).at, range(3))
        names = {"raw": convert(raw, DType.WIDE), "origin": origin, "low": low, "high": high}
        names["scale"] = scale
        names["value"] = formula("exp(raw)*scale" if value.log else "raw*scale", names)
        start = formula("log(origin/scale)" if value.log else "origin/scale", names)
        wide = formula(_EXACT, names | {"start": convert(convert(start, DType.REAL), DType.WIDE)})
        values = {
            DType.WIDE: wide,
            DType.REAL: convert(wide, DType.REAL) if value.log else raw * scale,
        }
        arrays = {
            dtype: derived(name.for_its(Kind.COEFFICIENT, dtype.value), each, size)
            for dtype, each in values.items()
        }
        self.formulas: dict[tuple[Name, DType], Array] = {
            (own, dtype): array for own in value.selection.arrays for dtype, array in arrays.items()
        }
