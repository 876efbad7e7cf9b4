"""Turn elementwise Array API code into a Triton function, so that policy is written only once."""

import functools
import hashlib
import linecache
from collections.abc import Callable, Sequence
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice


def _operator(form: str, is_flag: bool = False) -> Callable[..., Term]:
    return lambda self, *others: self.trace.emit(form, self, *others, is_flag=is_flag)


class Term:
    """A float64 value or a flag, by its name in the source."""

    __array_ufunc__ = None  # NumPy's scalars then leave an operator to this class.

    def __init__(self, trace: Trace, name: str, is_flag: bool = False) -> None:
        self.trace = trace
        self.name = name
        self.is_flag = is_flag

    __add__ = __radd__ = _operator("{0} + {1}")
    __mul__ = __rmul__ = _operator("{0} * {1}")
    __sub__ = _operator("{0} - {1}")
    __rsub__ = _operator("{1} - {0}")
    __truediv__ = _operator("{0} / {1}")
    __rtruediv__ = _operator("{1} / {0}")
    __neg__ = _operator("{0} * -1")
    __pow__ = _operator("libdevice.pow({0}, {1})")
    __and__, __or__, __xor__ = (_operator(f"{{0}} {sign} {{1}}", True) for sign in "&|^")
    __lt__, __le__, __gt__, __ge__ = (
        _operator(f"{{0}} {sign} {{1}}", True) for sign in ("<", "<=", ">", ">=")
    )
    __eq__: Any = _operator("{0} == {1}", True)
    __ne__: Any = _operator("~({0} == {1})", True)


class Trace:
    """Records source code, as the `xp` namespace of the traced function.

    With `numbers`, constants become arguments of the kernel, so that it is compiled once, whatever
    their values.
    """

    float64 = None

    def __init__(self, numbers: list[float] | None = None) -> None:
        self.lines = list[str]()
        self.numbers = numbers

    def named(self, operand: Term | float) -> str:
        if isinstance(operand, Term):
            return operand.name
        if self.numbers is None:
            return f"tl.full((), float('{float(operand)!r}'), tl.float64)"
        self.numbers.append(float(operand))
        return f"number{len(self.numbers) - 1}.to(tl.float64, bitcast=True)"

    def emit(self, form: str, *operands: Term | float, is_flag: bool = False) -> Term:
        result = Term(self, f"t{len(self.lines)}", is_flag)
        self.lines.append(f"{result.name} = {form.format(*map(self.named, operands))}")
        return result

    def abs(self, x: Term) -> Term:
        return self.emit("tl.abs({0})", x)

    def sqrt(self, x: Term) -> Term:
        return self.emit("libdevice.sqrt_rn({0})", x)

    def square(self, x: Term) -> Term:
        return self.emit("{0} * {0}", x)

    def astype(self, x: Term, dtype: None) -> Term:
        return self.emit("{0}.to(tl.float64)", x)

    def where(self, condition: Term, a: Term | float, b: Term | float) -> Term:
        return self.emit("tl.where({0}, {1}, {2})", condition, a, b)

    def maximum(self, a: Term, b: Term | float) -> Term:
        return self.emit("tl.where(({0} <= {1}) | ~({1} == {1}), {1}, {0})", a, b)

    def minimum(self, a: Term, b: Term | float) -> Term:
        return self.emit("tl.where(({0} >= {1}) | ~({1} == {1}), {1}, {0})", a, b)


@functools.cache
def jitted(stem: str, parameters: Sequence[str], lines: Sequence[str]) -> Any:
    """Make a Triton function from lines of source.

    Its name has their hash, since Triton caches by it.
    """
    body = f"({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in lines)
    name = f"{stem}_{hashlib.sha256(body.encode()).hexdigest()[:12]}"
    source = f"def {name}{body}"
    path = f"<{name}>"
    scope = {"tl": tl, "libdevice": libdevice, "__name__": __name__}
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    exec(compile(source, path, "exec"), scope)
    return triton.jit(scope[name])


def function_of(function: Callable[..., Sequence[Term]], *parameters: str) -> Any:
    """Trace function(xp, *terms), which returns several terms, into one that a kernel can call."""
    trace = Trace()
    results = function(trace, *(Term(trace, name) for name in parameters))
    return jitted(
        "traced", parameters, (*trace.lines, f"return {', '.join(r.name for r in results)}")
    )
