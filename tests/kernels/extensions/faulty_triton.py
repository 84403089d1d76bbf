"""Triton kernels for `x * x + 1` on rows of 1024, each with one fault or one reason to be slow."""

import torch
import triton
import triton.language as tl


@triton.jit
def plain(x, y, n):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    v = tl.load(x + at)
    tl.store(y + at, v * v + 1)


@triton.jit
def far_store(x, y, n):
    at = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
    v = tl.load(x + at)
    tl.store(y + at * n, v * v + 1)  # the fault of far_store


@triton.jit
def far_load(x, y, n):
    at = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
    v = tl.load(x + at + tl.program_id(0).to(tl.int64) * n * n)  # the fault of far_load
    tl.store(y + at, v * v + 1)


@triton.jit
def wrapped_offset(x, y, n):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    v = tl.load(x + at * n // n * 4096)  # the fault of wrapped_offset
    tl.store(y + at, v * v + 1)


@triton.jit
def wrong_stride(x, y, n):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, 1024)
    v = tl.load(x + row * 1024 + columns)
    tl.atomic_add(y + row * n * 1024 + columns, v * v + 1)  # the fault of wrong_stride


@triton.jit
def second_of_two(x, y, n):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    index = (tl.load(y + at) * 1e10).to(tl.int64)
    v = tl.load(x + index)  # the fault of second_of_two
    tl.store(y + at, v)


@triton.jit
def four_programs(x, y, n):
    for start in range(tl.program_id(0) * 1024, n, 4096):
        v = tl.load(x + start + tl.arange(0, 1024))
        tl.store(y + start + tl.arange(0, 1024), v * v + 1)


def run(x, name):
    y = torch.empty_like(x)
    if name == "row_by_row":
        for rows, results in zip(x.split(64), y.split(64), strict=True):
            plain[(64,)](rows, results, 0)
        return y
    if name == "second_of_two":
        plain[(len(x),)](x, y, 0)
    globals()[name][(4 if name == "four_programs" else len(x),)](x, y, x.numel())
    return y
