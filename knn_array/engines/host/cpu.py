"""Which instructions this CPU has. Numba's variables can name another CPU in its place."""

import functools
import os

from numpy._core._multiarray_umath import __cpu_features__
lazy import llvmlite.binding as llvm

# This maps NumPy's names to LLVM's. On Arm, LLVM does not list the dot product itself.
_NAMES = frozendict(
    {
        "AVX2": "+avx2",
        "FMA3": "+fma",
        "AVX512BW": "+avx512bw",
        "AVX512VNNI": "+avx512vnni",
        "AVX512VPOPCNTDQ": "+avx512vpopcntdq",
        "ASIMDDP": "+dotprod",
    }
)
FAMILIES = frozendict(
    {
        "avx512": {"+avx512vnni", "+avx512bw"},
        "avxvnni": {"+avxvnni", "+avx2", "+fma"},
        "avx2": {"+avx2", "+fma"},
        "arm": {"+dotprod"},
    }
)


def _named_features() -> str | None:
    generic = os.environ.get("NUMBA_CPU_NAME", "").lower() == "generic"
    return os.environ.get("NUMBA_CPU_FEATURES", "" if generic else None)


def _found() -> list[str]:
    return [feature for name, feature in _NAMES.items() if __cpu_features__.get(name)]


def families(features: str) -> list[str]:
    """List the families of instruction sets that these features allow, best first."""
    return [name for name, needs in FAMILIES.items() if needs <= set(features.split(","))]


@functools.cache
def family() -> str:
    """Return the best family that can be told without importing a compiler."""
    named = _named_features()
    return next(iter(families(",".join(_found()) if named is None else named)), "standard")


@functools.cache
def target() -> tuple[str, str]:
    """Return the CPU name and the features that kernels are compiled for."""
    features = _named_features()
    if features is None:
        try:
            listed = llvm.get_host_cpu_features().flatten().split(",")
        except RuntimeError:  # LLVM lists none on some systems.
            listed = []
        features = ",".join(dict.fromkeys(filter(None, listed + _found())))
    return os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name(), features
