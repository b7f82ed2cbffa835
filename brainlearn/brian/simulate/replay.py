"""Make Brian2 draw the mirror's counter-based random numbers in place of its own."""

import ast
from collections import Counter
from typing import Any

import numpy as np
import torch
from brian2 import Clock as BrianClock
from brian2 import Function, NeuronGroup
from brian2.codegen.statements import Statement
from brian2.utils.stringtools import get_identifiers, word_substitute
from numpy.typing import ArrayLike

from brainlearn.brian.read import GAUSSIAN, RunnerCode, Shifter, binomial_parameters, random_kind
from brainlearn.ir import mix, mix_in_c, noise, poisson_quantile, poisson_quantile_in_c

# Every name ends in the site, since Brian2 pastes the code of each function in beside the others.
_C_SOURCE = """
QUALIFIER int mix(uint32_t a, uint32_t b) {{
    {mix}
    return word;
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
_C_BINOMIAL = """const double thresholds[] = {{{thresholds}}};
    int count = 0;
    while (first > thresholds[count]) count++;
    return {least} + count;"""
_C_WITH_CHANCE = """const double n = {n}, p = mean < 0 ? 0 : mean > 1 ? 1 : mean;
    if ({gaussian}) return n * p + sqrt(n * p * (1 - p)) * {normal};
    const double rarer = p > 0.5 ? 1 - p : p, drawn = p > 0.5 ? 1 - first : first;
    double count = 0, term = pow(1 - rarer, n);
    for (double total = term; drawn > total && count < n; total += term)
        term *= (n - count) / (count + 1) * rarer / (1 - rarer), count += 1;
    return p > 0.5 ? n - count : count;"""
_CYTHON_SOURCE = '''
cdef extern from *:
    """
{source}
    """
    {returns} {name}(double, long long, int, int{element})
'''
_WORD = compile(noise.WORD, "noise", "eval")
_NORMAL = compile(noise.NORMAL, "noise", "eval")


def _mix(a: ArrayLike, b: ArrayLike) -> np.ndarray:
    return mix(np.asarray(a, np.int64), np.asarray(b, np.int64))


class _Draw:
    """One call of a random function, for each of Brian2's targets."""

    def __init__(self, site: int, kind: str, original: Any, inputs: int | None) -> None:
        """A binomial draw among so many ``inputs`` takes its chance in the place of a mean."""
        self._inputs = inputs
        self.name, self._site, self._kind = f"_draw_{site}", site, kind
        self._loc, self._scale = 0.0, 1.0
        if kind == "binomial" and inputs is None:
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
        if self._kind == "randn" or self._inputs is not None:
            normal = eval(_NORMAL, names, {"first": first, "second": uniform(self._site + 1)})
            if self._inputs is None:
                return normal * self._scale + self._loc
            n, p = self._inputs, float(np.clip(mean, 0, 1))
            if eval(GAUSSIAN, {"n": n, "p": p}):
                return n * p + np.sqrt(n * p * (1 - p)) * normal
            least, steps = noise.binomial_steps(n, p)
            return least + np.searchsorted(steps, first)
        if self._kind == "binomial":
            return self._least + np.searchsorted(self._steps, first)
        arguments = (torch.from_numpy(np.array(each, float)) for each in (first, mean))
        return poisson_quantile(*arguments).numpy()

    def _c_body(self) -> str:
        if self._inputs is not None:
            return _C_WITH_CHANCE.format(n=self._inputs, gaussian=GAUSSIAN, normal=noise.NORMAL)
        if self._kind == "binomial":
            thresholds = ", ".join(map(repr, [*self._steps, 2.0]))
            return _C_BINOMIAL.format(thresholds=thresholds, least=self._least)
        normal = f"return {noise.NORMAL} * {self._scale!r} + {self._loc!r};"
        poisson = f"const double probability = first;\n{poisson_quantile_in_c()}"
        return {"rand": "return first;", "randn": normal, "poisson": poisson}[self._kind]

    def as_function(self, scalar: bool) -> Function:
        counts = self._kind in ("poisson", "binomial") and self._inputs is None
        returns = "int" if counts else "double"
        source = _C_SOURCE.format(
            word=noise.WORD,
            mix=mix_in_c("uint32_t"),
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


def key_holder(clock: BrianClock) -> NeuronGroup:
    """A group whose ``first_key`` and ``second_key`` are to be set for each trial."""
    model = "first_key : integer (shared)\nsecond_key : integer (shared)"
    return NeuronGroup(1, model, clock=clock, name="brainlearn_noise")


class _Rewriter(ast.NodeTransformer):
    """Replaces calls in the order in which the mirror numbers them: arguments first."""

    def __init__(self, code: RunnerCode, stream: int) -> None:
        self._code, self._stream = code, stream
        self._draws: Counter[tuple[str, str]] = Counter()
        self._statement: Any = None
        self.functions: dict[str, Function] = {}
        self.step = f"_step_of_{code.runner.clock.name}"

    def rewrite(self, statement: Statement, text: str) -> str:
        self._statement = statement
        return ast.unparse(self.visit(ast.parse(text.strip(), mode="eval")))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name, args = ast.unparse(node.func), [ast.unparse(arg) for arg in node.args]
        function, statement = self._code.variables[name], self._statement
        if kind := random_kind(function):
            occurrence = self._draws[statement.var, kind]
            self._draws[statement.var, kind] += 1
            site = noise.site_of(self._stream, statement.var, kind, occurrence)
            draw = _Draw(
                site,
                kind,
                function,
                int(self._code.runner.N) if kind == "binomial" and args else None,
            )
            self.functions[draw.name] = draw.as_function(statement.scalar)
            name, args = draw.name, [*(args or ["0"]), self.step, "_first_key", "_second_key"]
        return ast.parse(f"{name}({', '.join(args)})", mode="eval").body


def replay(
    code: RunnerCode, statements: list[Statement], stream: int, keys: Any, shifter: Shifter
) -> None:
    """Rewrite a runner's code for good, so call this in a forked process only.

    ``statements`` come from `written_statements`, and ``keys`` from `key_holder`.
    """
    rewriter, runner = _Rewriter(code, stream), code.runner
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
