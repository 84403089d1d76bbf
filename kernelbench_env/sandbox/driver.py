"""The few CUDA driver calls that torch does not expose. They act on torch's context."""

import ctypes
import functools
from typing import Any

CUDA_ERROR_OUT_OF_MEMORY = 2
LAZY_ENABLE_PEER_ACCESS = 1


class DriverError(RuntimeError):
    pass


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: Any) -> None:
    if not hasattr(_library(), name):
        raise DriverError(f"This driver has no {name}")
    code = getattr(_library(), name)(*arguments)
    if code == CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(f"{name}: out of device memory")
    if code:
        raise DriverError(f"{name} failed with CUDA error {code}")


def allocate(size: int) -> int:
    pointer = ctypes.c_uint64()
    call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(size))
    return pointer.value


def free(pointer: int) -> None:
    call("cuMemFree_v2", ctypes.c_uint64(pointer))


def export(pointer: int) -> bytes:
    handle = _IpcHandle()
    call("cuIpcGetMemHandle", ctypes.byref(handle), ctypes.c_uint64(pointer))
    return bytes(handle)


def open_exported(handle: bytes) -> int:
    pointer = ctypes.c_uint64()
    call("cuIpcOpenMemHandle_v2", ctypes.byref(pointer), _IpcHandle.from_buffer_copy(handle), LAZY_ENABLE_PEER_ACCESS)
    return pointer.value


def reset_persisting_l2() -> None:
    # Fails only on devices that cannot pin anything in L2.
    _library().cuCtxResetPersistingL2Cache()


def synchronize_address() -> int:
    return ctypes.cast(_library().cuCtxSynchronize, ctypes.c_void_p).value or 0
