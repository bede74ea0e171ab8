"""Safetensors files as arrays, one tensor at a time."""

from math import prod
from pathlib import Path

import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from strata.models.convert.config import CannotConvertError

# numpy has no bfloat16: it is read as the upper half of a float32.
STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def list_tensors(path: Path) -> dict[str, LocalTensor]:
    damaged = CannotConvertError(f"{path.name} is damaged or cut short")
    try:
        tensors = SafetensorsLocal(path).tensors
        # BERT saves the numbers from 0 on beside its weights.
        tensors = {name: t for name, t in tensors.items() if not name.endswith(".position_ids")}
        for name, tensor in tensors.items():
            if tensor.dtype not in STORAGE:
                raise CannotConvertError(f"{name} is of type {tensor.dtype}")
            size_bytes = prod(tensor.shape) * np.dtype(STORAGE[tensor.dtype]).itemsize
            place = tensor.data_range
            if place.size != size_bytes or place.offset + size_bytes > path.stat().st_size:
                raise damaged
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged from error
    return tensors


def values_of(tensor: LocalTensor) -> NDArray[np.float32]:
    stored = tensor.mmap_bytes().view(STORAGE[tensor.dtype]).reshape(tensor.shape)
    if tensor.dtype == "BF16":
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32)
