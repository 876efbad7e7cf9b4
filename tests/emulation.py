"""Other CPUs' byte instructions, in plain vector arithmetic."""

import functools
import operator

from knn_array.engines.host.kernels.vectors import I8, I16, I32, I64


def _bytes(value, signed):
    wide = value.bits_as(I8, value.lanes * value.dtype.width // 8).to(I32)
    return (wide ^ 128) - 128 if signed else wide


def _sums(terms, group):
    return functools.reduce(
        operator.add, (terms.shuffle(range(i, terms.lanes, group)) for i in range(group))
    )


def _dot(first_signed, second_signed):
    return lambda v, total, a, b: (
        total + _sums(_bytes(a, first_signed) * _bytes(b, second_signed), 4)
    )


def _gaps(v, a, b):
    a, b = _bytes(a, False), _bytes(b, False)
    return v.maximum(a - b, b - a)


def _saturated_pairs(v, a, b):
    pairs = _sums(_bytes(a, False) * _bytes(b, True), 2)
    return v.minimum(v.maximum(pairs, -32768), 32767).to(I16)


INSTRUCTIONS = {
    "vpdpbusd": _dot(False, True),
    "sdot": _dot(True, True),
    "udot": _dot(False, False),
    "uabd": lambda v, a, b: _gaps(v, a, b).to(I8),
    "psad.bw": lambda v, a, b: _sums(_gaps(v, a, b), 8).to(I64),
    "pmadd.ub.sw": _saturated_pairs,
    "pmadd.wd": lambda v, a, b: _sums(a.to(I32) * b.to(I32), 2),
    "pmaddw.d": lambda v, a, b: _sums(a.to(I32) * b.to(I32), 2),
}


def emulating(call):
    def replacement(v, name, result, *arguments):
        for instruction, emulate in INSTRUCTIONS.items():
            if instruction in name:
                return emulate(v, *arguments)
        return call(v, name, result, *arguments)

    return replacement
