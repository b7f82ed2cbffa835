"""Make Brian2 draw the mirror's counter-based random numbers in place of its own."""

import ast
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from brian2 import Function, NeuronGroup
from brian2.codegen.translation import make_statements
from brian2.utils.stringtools import get_identifiers, word_substitute

from brainlearn.brian.blocks import Block, abstract_code
from brainlearn.brian.calls import binomial_parameters, random_kind
from brainlearn.brian.timed_inputs import Shifter
from brainlearn.program import noise

# Every name ends in the site, since Brian2 pastes the code of each function in beside the others.
_C_SOURCE = """
QUALIFIER int mix(uint32_t a, uint32_t b) {{
    uint32_t word = a + b * 0x61C88647u;
    word = (word ^ word >> 16) * 0x7FEB352Du;
    word = (word ^ word >> 15) * 0x846CA68Bu;
    return (word ^ word >> 16) >> 1;
}}
QUALIFIER double uniform(int site, int step, int first_key, int second_key, int element) {{
    return ({word} + 0.5) / 2147483648.0;
}}
QUALIFIER {returns} draw(double mean, int64_t steps, int first_key, int second_key{element}) {{
    const int step = steps % 2147483648LL;
    const double first = uniform({site}, step, first_key, second_key, {position});
    const double second = uniform({site} + 1, step, first_key, second_key, {position});
    {body}
}}
"""
_C_POISSON = """if (!(mean > 0 && mean < 2e9)) return 0;
    double count = fmax(floor(mean - 8 * sqrt(mean)), 0.0);
    double term = exp(count * log(mean) - mean - lgamma(count + 1)), total = term;
    while (total < first && (count < mean || term > 1e-17)) {
        count += 1;
        term = term * mean / count;
        total += term;
    }
    return (int)count;"""
_C_BINOMIAL = """const double thresholds[] = {{{thresholds}}};
    int count = 0;
    while (first > thresholds[count]) count++;
    return {least} + count;"""
_CYTHON_SOURCE = '''
cdef extern from *:
    """
{source}
    """
    {returns} {name}(double, long long, int, int{element})
'''
_WORD = compile(noise.WORD, "noise", "eval")
_NORMAL = compile(noise.NORMAL, "noise", "eval")


def _mix(a: Any, b: Any) -> np.ndarray:
    word = np.asarray(a).astype(np.uint32) + np.asarray(b).astype(np.uint32) * np.uint32(0x61C88647)
    word = (word ^ word >> np.uint32(16)) * np.uint32(0x7FEB352D)
    word = (word ^ word >> np.uint32(15)) * np.uint32(0x846CA68B)
    return (word ^ word >> np.uint32(16)) >> np.uint32(1)


class _Draw:
    """One call of a random function, for each of Brian2's targets."""

    def __init__(self, site: int, kind: str, original: Any) -> None:
        self.name, self._site, self._kind = f"_draw_{site}", site, kind
        self._loc, self._scale = 0.0, 1.0
        if kind == "binomial":
            known = binomial_parameters(original)
            if "loc" in known:
                self._kind = "randn"
                self._loc, self._scale = float(known["loc"]), float(known["scale"])
            else:
                self._least, self._steps = noise.binomial_steps(int(known["n"]), float(known["p"]))

    def _numpy(
        self, mean: Any, step: Any, first_key: Any, second_key: Any, element: Any = 0
    ) -> Any:
        names = {"first_key": first_key, "second_key": second_key, "element": element}
        names |= {"step": step % 2**31, "mix": _mix, "sqrt": np.sqrt, "log": np.log, "cos": np.cos}

        def uniform(site: int) -> np.ndarray:
            with np.errstate(over="ignore"):
                return (eval(_WORD, names, {"site": site}) + 0.5) / 2**31

        first = uniform(self._site)
        if self._kind == "rand":
            return first
        if self._kind == "randn":
            normal = eval(_NORMAL, names, {"first": first, "second": uniform(self._site + 1)})
            return normal * self._scale + self._loc
        if self._kind == "binomial":
            return self._least + np.searchsorted(self._steps, first)
        from scipy.stats import poisson  # a slow import that few networks need

        valid = (mean > 0) & (mean < 2e9)
        return (poisson.ppf(first, np.where(valid, mean, 1)) * valid).astype(np.int32)

    def _c_body(self) -> str:
        if self._kind == "binomial":
            thresholds = ", ".join(map(repr, [*self._steps, 2.0]))
            return _C_BINOMIAL.format(thresholds=thresholds, least=self._least)
        normal = f"return {noise.NORMAL} * {self._scale!r} + {self._loc!r};"
        return {"rand": "return first;", "randn": normal, "poisson": _C_POISSON}[self._kind]

    def as_function(self, scalar: bool) -> Function:
        returns = "int" if self._kind in ("poisson", "binomial") else "double"
        source = _C_SOURCE.format(
            word=noise.WORD,
            site=self._site,
            returns=returns,
            element="" if scalar else ", int element",
            position="0" if scalar else "element",
            body=self._c_body(),
        )
        names = {name: f"_{name}_{self._site}" for name in ("mix", "uniform", "draw")}
        source = word_substitute(source, names)
        plain = source.replace("QUALIFIER", "static inline")
        codes = {
            "numpy": self._numpy,
            "cpp": plain,
            "cuda": source.replace("QUALIFIER", "__host__ __device__ static inline"),
            "cython": _CYTHON_SOURCE.format(
                source="\n".join(f"    {line}" for line in plain.splitlines()),
                returns=returns,
                name=self.name,
                element="" if scalar else ", int",
            ),
        }
        function = Function(
            self._numpy,
            arg_units=[1] * 4,
            return_unit=1,
            return_type="integer" if returns == "int" else "float",
            auto_vectorise=not scalar,
        )
        for target in ("cuda", "cython", "cpp", "numpy"):
            function.implementations.add_implementation(target, codes[target], name=self.name)
        return function


def key_holder(clock: Any) -> NeuronGroup:
    """A group whose ``first_key`` and ``second_key`` are to be set for each trial."""
    model = "first_key : integer (shared)\nsecond_key : integer (shared)"
    return NeuronGroup(1, model, clock=clock, name="brainlearn_noise")


class _Rewriter(ast.NodeTransformer):
    """Replaces calls in the order in which the mirror numbers them: arguments first."""

    def __init__(self, block: Block, stream: int) -> None:
        self._block, self._stream = block, stream
        self._draws: Counter[tuple[str, str]] = Counter()
        self._statement: Any = None
        self.functions: dict[str, Function] = {}
        self.step = f"_step_of_{block.runner.clock.name}"

    def rewrite(self, statement: Any, text: str) -> str:
        self._statement = statement
        return ast.unparse(self.visit(ast.parse(text.strip(), mode="eval")))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name, args = ast.unparse(node.func), [ast.unparse(arg) for arg in node.args]
        function, statement = self._block.variables[name], self._statement
        if kind := random_kind(function):
            occurrence = self._draws[statement.var, kind]
            self._draws[statement.var, kind] += 1
            site = noise.site_of(self._stream, statement.var, kind, occurrence)
            draw = _Draw(site, kind, function)
            self.functions[draw.name] = draw.as_function(statement.scalar)
            name, args = draw.name, [*(args or ["0"]), self.step, "_first_key", "_second_key"]
        return ast.parse(f"{name}({', '.join(args)})", mode="eval").body


def written_statements(block: Block, namespace: Mapping[str, Any]) -> list[Any]:
    """The statements that Brian2 itself runs. A block's own may have been restated."""
    code = abstract_code(block.runner, namespace)
    scalar, vector = make_statements(code, block.variables, np.float64, optimise=False)
    return scalar + vector


def replay(block: Block, statements: list[Any], stream: int, keys: Any, shifter: Shifter) -> None:
    """Rewrite a runner's code for good, so call this in a forked process only.

    ``statements`` come from `written_statements`, and ``keys`` from `key_holder`.
    """
    rewriter, runner = _Rewriter(block, stream), block.runner
    lines: list[str] = []
    renamed: dict[str, str] = {}
    for statement in statements:
        text = word_substitute(rewriter.rewrite(statement, shifter(statement.expr)), renamed)
        if statement.subexpression:
            # Brian2 puts a subexpression back by itself, so one that has changed needs a new name.
            changed = [*rewriter.functions, *shifter.inputs, *renamed.values()]
            if get_identifiers(text).isdisjoint(changed):
                continue
            renamed[statement.var] = f"_replayed_{statement.var}"
        target = renamed.get(statement.var, statement.var)
        lines.append(f"{target} {statement.op.replace(':', '')} {text}")

    scope = runner.group.variables
    scope._variables.update(rewriter.functions)
    if rewriter.functions:
        counters = {
            rewriter.step: runner.clock.variables["timestep"],
            "_first_key": keys.variables["first_key"],
            "_second_key": keys.variables["second_key"],
        }
        scope._variables.update(counters)
        scope.indices.update(dict.fromkeys(counters, "0"))
    vars(runner).update(
        abstract_code="\n".join(lines),
        user_code="",
        check_units=False,  # reading has checked the original
        update_abstract_code=lambda *args, **options: None,
    )
