"""The byte kernels compile for every instruction set, to the intended instruction."""

import llvmlite.binding as llvm
import pytest
from llvmlite import ir
from processes import python

from knn_array.engines.host.kernels.vectors import I8, I32, I64, Memory, Value, Vectors
from knn_array.screens.integer import tiles
from knn_array.screens.integer.layout import TILES

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
TARGETS = {
    "avx512_dot": (X86, "cascadelake", "vpdpbusd"),
    "avxvnni_dot": (X86, "alderlake", "vpdpbusd"),
    "avx2_dot": (X86, "haswell", "vpmaddubsw"),
    "arm_dot": (ARM, "neoverse-n1", "sdot"),
    "avx512_words": (X86, "skylake-avx512", "vpmaddwd"),
    "avx2_words": (X86, "haswell", "vpmaddwd"),
    "avx512_gaps": (X86, "cascadelake", "vpsadbw"),
    "avx2_gaps": (X86, "haswell", "vpsadbw"),
    "arm_gaps": (ARM, "neoverse-n1", "udot"),
}


@pytest.mark.parametrize("name", TILES)
def test_the_tile_compiles(name):
    triple, cpu, instruction = TARGETS[name]
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module = ir.Module()
    kind = ir.FunctionType(ir.VoidType(), [I8.as_pointer()] * 4 + [I64] * 7)
    function = ir.Function(module, kind, "scan")
    v = Vectors(ir.IRBuilder(function.append_basic_block()))
    numbers = [Value(v, argument) for argument in function.args[4:]]
    codes, queries, chosen, totals = (
        Memory(v, address, dtype, numbers[first : first + 2])
        for address, dtype, first in zip(
            function.args, (I8, I8, I64, I32), (0, 1, 0, 0), strict=False
        )
    )
    tiles.multiply.trace(v, name, codes, queries, chosen, *numbers[3:], totals)
    v.builder.ret_void()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu)
    assembly = machine.emit_assembly(llvm.parse_assembly(str(module)))
    assert assembly.count(f"\t{instruction}\t") >= TILES[name].rows * TILES[name].vectors


@pytest.mark.thorough
def test_a_cpu_without_byte_instructions_uses_the_portable_screen():
    code = """import numpy as np, knn_array as ka
X = np.random.default_rng(0).standard_normal((9000, 40))
model = ka.NearestNeighbors(algorithm="tuned", n_jobs=1).fit(X)
expected = ka.kneighbors(X, X[:99], 5, algorithm="portable")
same = map(np.array_equal, model.kneighbors(X[:99]), expected)
print(all(same), model.explain(X).split()[0])"""
    output = python(code, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="").communicate()[0].split()
    assert output[0] == "True"
    assert output[1] not in ("byte", "word")
