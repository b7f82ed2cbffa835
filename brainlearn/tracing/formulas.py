"""NumPy's elementwise functions, by name, in the operators of the IR."""

import math

_SAME = "exp expm1 log log10 log1p sqrt sin cos tan sinh cosh tanh arcsin arccos arctan"
_SAME += " sign floor ceil trunc exprel"

FORMULAS = {name: f"{name}(a)" for name in _SAME.split()} | {
    "add": "a + b",
    "subtract": "a - b",
    "multiply": "a*b",
    "divide": "a/b",
    "floor_divide": "a // b",
    "remainder": "a % b",
    "fmod": "sign(a)*(abs(a) % abs(b))",
    "negative": "-a",
    "reciprocal": "1/a",
    "square": "a*a",
    "cbrt": "sign(a)*abs(a)**(1/3)",
    "exp2": "2**a",
    "log2": "log(a)/log(2)",
    "logaddexp": "where(a < b, b, a) + log1p(exp(-abs(a - b)))",
    "expit": "1/(1 + exp(-a))",
    "arcsinh": "sign(a)*log1p(abs(a) + a*a/(1 + sqrt(1 + a*a)))",
    "arccosh": "log(a + sqrt(a*a - 1))",
    "arctanh": "(log1p(a) - log1p(-a))/2",
    "arctan2": "where(abs(b) > abs(a), arctan(a/b) + where(b > 0, 0, where(a < 0, -pi, pi)), "
    "where(a == 0, 0, sign(a)*pi/2 - arctan(b/a)))",
    "copysign": "where(b < 0 or 1/b < 0, -abs(a), abs(a))",
    "hypot": "sqrt(a*a + b*b)",
    "rint": "floor(a + 0.5) - (a % 2 == 0.5)",
    "heaviside": "where(a == 0, b, a > 0)",
    "less": "a < b",
    "less_equal": "a <= b",
    "greater": "a > b",
    "greater_equal": "a >= b",
    "equal": "a == b",
    "not_equal": "a != b",
    "isnan": "a != a",
    "isfinite": "abs(a) < inf",
    "isinf": "abs(a) == inf",
    "where": "where(a, b, c)",
}
for _names, _formula in {
    "positive conjugate cast": "a",
    "power float_power": "a**b",
    "absolute fabs": "abs(a)",
    "maximum fmax": "where(a < b, b, a)",
    "minimum fmin": "where(a > b, b, a)",
    "deg2rad radians": "a*(pi/180)",
    "rad2deg degrees": "a*(180/pi)",
    "logical_and bitwise_and": "a and b",
    "logical_or bitwise_or": "a or b",
    "logical_xor bitwise_xor": "(not a) != (not b)",
    "logical_not invert": "not a",
}.items():
    FORMULAS |= dict.fromkeys(_names.split(), _formula)

ONLY_FOR_BOOLEANS = {"bitwise_and", "bitwise_or", "bitwise_xor", "invert"}
NUMBERS = {"pi": math.pi, "inf": math.inf}
