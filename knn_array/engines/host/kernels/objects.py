"""Compile a kernel to object code that Python can call without importing Numba.

The entry point takes the tuple of arguments, and the exception to raise for a wrong array. It reads
arrays through the buffer protocol, and releases the interpreter's lock while the kernel runs.

The exception is passed in because importing Numba changes what the symbol PyExc_TypeError means.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.np.arrayobj import populate_array

from .vectors import I1, I8, I32, I64

POINTER = I8.as_pointer()
SIZES = I64.as_pointer()
BUFFER = ir.LiteralStructType(
    [POINTER, POINTER, I64, I64, I32, I32, POINTER, SIZES, SIZES, SIZES, POINTER]
)
# These are the positions of the fields of Py_buffer.
DATA, ITEMSIZE, NDIM, FORMAT, SHAPE, STRIDES = 0, 3, 5, 6, 7, 8
# These are the flags of PyObject_GetBuffer.
WRITABLE = 0x1
WITH_FORMAT = 0x4
LAYOUTS = {"A": 0x18, "C": 0x38}


class _Entry:
    def __init__(self, context: Any, module: Any) -> None:
        function = ir.Function(module, ir.FunctionType(I64, [POINTER, POINTER]), "entry")
        self.context = context
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.api = context.get_python_api(self.builder)
        self.views = list[Any]()
        self.arguments, self.exception = function.args
        self.end = function.append_basic_block()
        self.result = cgutils.alloca_once_value(self.builder, I64(0))

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, kind, name), arguments
        )

    def _leave_on_error(self) -> None:
        with cgutils.if_unlikely(self.builder, self.api.c_api_error()):
            self.builder.branch(self.end)

    def _unboxed(self, kind: Any, value: Any) -> Any:
        self._leave_on_error()
        if isinstance(kind, types.BaseTuple):
            items = [self._unboxed(k, self.api.tuple_getitem(value, i)) for i, k in enumerate(kind)]
            return self.context.make_tuple(self.builder, kind, items)
        if isinstance(kind, types.Array):
            return self._array(kind, value)
        if kind == types.float64:
            return self.api.float_as_double(value)
        return self.api.long_as_longlong(value)

    def _holds_floats(self, text: Any) -> Any:
        """Test whether a buffer's format, a letter after any byte order, is a float's d, e or f."""
        builder = self.builder
        first, second = (builder.load(builder.gep(text, [I32(i)])) for i in (0, 1))
        letter = builder.select(builder.icmp_unsigned("==", second, I8(0)), first, second)
        return builder.icmp_unsigned("<", builder.sub(letter, I8(ord("d"))), I8(3))

    def _array(self, kind: Any, value: Any) -> Any:
        context = self.context
        builder = self.builder
        view = cgutils.alloca_once(builder, BUFFER)
        with builder.goto_entry_block():  # Releasing a view of zeros does nothing.
            builder.store(BUFFER(None), view)
        self.views.append(view)
        flags = I32(LAYOUTS[kind.layout] | WITH_FORMAT | WRITABLE * kind.mutable)
        self._call("PyObject_GetBuffer", I32, value, view, flags)
        self._leave_on_error()
        fields = cgutils.unpack_tuple(builder, builder.load(view))
        size = I64(kind.dtype.bitwidth // 8)
        pairs = (
            (fields[ITEMSIZE], size),
            (fields[NDIM], I32(kind.ndim)),
            (self._holds_floats(fields[FORMAT]), I1(isinstance(kind.dtype, types.Float))),
        )
        mismatches = (builder.icmp_signed("!=", *pair) for pair in pairs)
        with cgutils.if_unlikely(builder, functools.reduce(builder.or_, mismatches)):
            self.api.err_set_string(self.exception, f"The kernel wants an {kind}.")
            builder.branch(self.end)
        array = context.make_array(kind)(context, builder)
        shape, strides = (
            [builder.load(builder.gep(fields[field], [I32(axis)])) for axis in range(kind.ndim)]
            for field in (SHAPE, STRIDES)
        )
        populate_array(
            array, builder.bitcast(fields[DATA], array.data.type), shape, strides, size, None
        )
        return array._getvalue()

    def emit(self, compiled: Any) -> None:
        context = self.context
        builder = self.builder
        signature = compiled.signature
        body = builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        arguments = self._unboxed(types.Tuple(signature.args), self.arguments)
        self._leave_on_error()
        callee = context.declare_function(builder.module, compiled.fndesc)
        thread = self.api.save_thread()
        _, returned = context.call_conv.call_function(
            builder,
            callee,
            signature.return_type,
            signature.args,
            cgutils.unpack_tuple(builder, arguments),
            attrs=("noinline",),
        )
        self.api.restore_thread(thread)
        if signature.return_type == types.int64:
            builder.store(returned, self.result)
        builder.branch(self.end)
        builder.position_at_end(self.end)
        for view in self.views:
            self._call("PyBuffer_Release", ir.VoidType(), view)
        builder.ret(builder.load(self.result))


@global_compiler_lock
def object_code(function: Callable[..., Any], signature: tuple[Any, ...]) -> bytes:
    """Compile a function with Numba, and return object code whose entry point is "entry"."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.nrt = False
    flags.error_model = "numpy"
    context = cpu_target.target_context
    library = context.codegen().create_library(function.__name__)
    library.enable_object_caching()
    compiled = compiler.compile_extra(
        cpu_target.typing_context, context, function, signature, None, flags, {}, library
    )
    module = library.create_ir_module("entry")
    _Entry(compiled.target_context, module).emit(compiled)
    library.add_ir_module(module)
    library.finalize()
    return bytes(library.serialize_using_object_code()[2][0])
