"""How the process gets and frees main memory while a model runs."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters


def keep_freed_memory() -> None:
    """Has glibc keep what tensors free, so that the next ones need no fresh pages from the kernel.

    It holds for the whole process. With another C library it does nothing.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)  # what loading a model freed is in pieces of the wrong sizes
        libc.mallopt(_MMAP_THRESHOLD, 32 * 2**20)  # the most that it takes
        libc.mallopt(_TRIM_THRESHOLD, 2**30)


@contextmanager
def uncollected() -> Iterator[None]:
    """Hides the objects that exist now from the garbage collector, which is slow to walk those of torch."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
