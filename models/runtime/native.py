"""The compiled kernels, and the structures of `kernels/sparse/program.h` that they take."""

import ctypes
import functools
import logging
from ctypes import c_double, c_int64, c_void_p
from enum import IntEnum
from typing import Any

import numpy as np

from models.kernels import build

logger = logging.getLogger("prunelab")

IS_FIRST, IS_LAST = 1 << 29, 1 << 30
LINE = 16  # words in a cache line, and in the widest vector
Kind = IntEnum("Kind", "LOAD STORE GATHER MAX_POOL CONVOLVE", start=0)
Curve = IntEnum("Curve", "CLAMP LEAKY HARD_SWISH SILU GELU GELU_TANH", start=0)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Buffer(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "start n_planes plane height width pitch image margin is_padded zero"),
        *_fields(c_int64, "is_integer n_channels lowest highest"),
        ("step", c_double),
    )


class Operation(ctypes.Structure):
    _fields_ = (
        ("kind", c_int64),
        *_fields(Buffer, "source result residual"),
        *_fields(c_int64, "tensor stride_y stride_x window_y window_x top left"),
        *_fields(c_void_p, "stream parts"),
        *_fields(c_int64, "n_parts n_rows n_vectors"),
        *_fields(c_void_p, "mask bias"),
        ("activation", c_int64),
        *_fields(c_double, "low high"),
        *_fields(c_void_p, "scales shifts"),
        *_fields(c_double, "own_low own_high own_scale residual_scale"),
    )

    def point_at(self, **arrays: np.ndarray) -> None:
        """The operation keeps the arrays alive."""
        for name, array in arrays.items():
            vars(self)[f"{name}_array"] = array = np.ascontiguousarray(array)
            setattr(self, name, array.ctypes.data)


class Kernels:
    def __init__(self, flags: tuple[str, ...]) -> None:
        self.name, loaded = build.build_name("sparse", flags), build.load("sparse", flags)
        facts = list((c_int64 * 6).in_dll(loaded, "facts"))
        self.lanes, most, most_dense, self.pairs_saturate, is_threaded, size = facts
        assert size == ctypes.sizeof(Operation)
        self.most_vectors = {1: most, 4: most_dense}  # by the channels in a record
        self._run = loaded.run
        self._run.argtypes = (c_void_p, c_int64, c_void_p, *[c_int64] * 2, c_void_p, *[c_int64] * 3)
        self._run.restype = None
        self._memory = build.Scratch()
        if not is_threaded:
            logger.warning("The compiler has no OpenMP, so the sparse kernels use one thread.")

    def run(
        self,
        operations: ctypes.Array[Operation],
        tensors: list[int],
        sizes: tuple[int, int],
        room: tuple[int, int],
        n_threads: int,
    ) -> None:
        """`tensors` has each one's address and four strides. `sizes` are the images in all and in
        a chunk, and `room` is the words of scratch and of workspace that the operations need.
        """
        n_words = sum(room)
        self._run(
            *(operations, len(operations), (c_int64 * len(tensors))(*tensors), *sizes),
            *(self._memory.address(4 * n_words * n_threads), n_words, room[0], n_threads),
        )


@functools.cache
def kernels(flags: tuple[str, ...] | None = None) -> Kernels:
    return Kernels(build.processor_flags() if flags is None else flags)
