"""Runs the real Triton kernels, under their real drivers, on array-api-strict's "device2".

Each buffer is copied between guard zones. Every load and store is checked against the buffers.
"""

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder

from knn_array.kernels.cuda import trust
from knn_array.kernels.cuda.launches import Buffer

GUARD, PATTERN = 4096, 0xA5
NAMES = {"fp": "float", "i": "int", "u": "uint"}


class Guarded:
    """As much of a PyTorch tensor as the interpreter needs."""

    def __init__(self, buffer):
        self.array, kind = buffer.array._array, buffer.element.rstrip("0123456789")
        self.dtype = NAMES[kind] + buffer.element.removeprefix(kind)
        assert np.dtype(self.dtype).itemsize == self.array.itemsize
        assert self.array.flags.c_contiguous or not buffer.aligned
        self.raw = np.full(self.array.nbytes + 2 * GUARD, PATTERN, np.uint8)
        self.inside = self.raw[GUARD:-GUARD].view(self.array.dtype).reshape(self.array.shape)
        self.inside[...] = self.array
        self.start = self.raw.ctypes.data + GUARD

    def finish(self):
        assert (self.raw[:GUARD] == PATTERN).all()
        assert (self.raw[-GUARD:] == PATTERN).all()
        if self.inside.tobytes() != self.array.tobytes():
            assert self.array.flags.c_contiguous, "on a GPU this would have written to a copy"
            self.array[...] = self.inside

    def data_ptr(self):
        return self.start

    def _same(self, *arguments, **options):
        return self

    untyped_storage = cpu = new_empty = set_ = copy_ = storage_offset = size = stride = _same


class InterpreterRuntime:
    def __init__(self):
        self.launches = {}

    def launch(self, launch):
        self.launches[launch.variant] = launch
        arguments = [Guarded(x) if isinstance(x, Buffer) else int(x) for x in launch.arguments]
        buffers = [x for x in arguments if isinstance(x, Guarded)]
        originals = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

        def check(pointers, mask):
            touched = pointers.data[mask.data.astype(bool)]
            if touched.size:
                low, high = int(touched.min()), int(touched.max())
                assert any(b.start <= low and high < b.start + b.array.nbytes for b in buffers)

        def load(builder, pointers, mask, *rest, **options):
            check(pointers, mask)
            return originals[0](builder, pointers, mask, *rest, **options)

        def store(builder, pointers, value, mask, *rest, **options):
            check(pointers, mask)
            return originals[1](builder, pointers, value, mask, *rest, **options)

        InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store = load, store
        try:
            launch.program[(launch.programs,)](*arguments, **launch.constants)
        finally:
            InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store = (
                originals
            )
        for buffer in buffers:
            buffer.finish()


class Strictly(trust.Kernels):
    """A failure must fail the test, not turn quietly into the portable answer."""

    def __setattr__(self, name, value):
        assert name != "unusable" or value is None, value
        super().__setattr__(name, value)


def install(place):
    if not isinstance(trust.DEVICES.get(place), Strictly):
        trust.DEVICES[place] = Strictly(InterpreterRuntime())
