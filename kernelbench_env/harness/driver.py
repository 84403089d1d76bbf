"""The few CUDA driver calls that torch does not expose. They act on torch's context."""

import ctypes
from typing import Any

from cuda.bindings import driver as cuda

_IPC_HANDLE_BYTES = 64
# Bound before any submission can rebind them.
_FUNCTIONS = {name: function for name, function in vars(cuda).items() if name.startswith("cu")}


class DriverError(RuntimeError):
    pass


def call(name: str, *arguments: Any) -> Any:
    """What the call gives back beside its status, if anything."""
    try:
        status, *results = _FUNCTIONS[name](*arguments)
    except RuntimeError as error:  # an older driver lacks it
        raise DriverError(f"{name}: {error}") from None
    if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(f"{name}: out of device memory")
    if status:
        raise DriverError(f"{name} failed with {status.name}")
    return results[0] if results else None


def export(pointer: int) -> bytes:
    handle = call("cuIpcGetMemHandle", pointer)
    return ctypes.string_at(handle.getPtr(), _IPC_HANDLE_BYTES)


def open_exported(exported: bytes) -> int:
    handle = cuda.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), exported, _IPC_HANDLE_BYTES)
    return int(call("cuIpcOpenMemHandle", handle, cuda.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS))


def address_of(name: str) -> int:
    """Of the function as CUDA 12.0 declares it, for native code to call."""
    return int(call("cuGetProcAddress", name.encode(), 12000, 0))
