"""Reads safetensors files with numpy alone, one tensor at a time."""

from dataclasses import dataclass
from math import prod
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from strata.models.convert.config import CannotConvertError

# numpy has no bfloat16: it is read as the upper half of a float32.
STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
LENGTH_BYTES = 8


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset_bytes: int
    dtype: str
    shape: tuple[int, ...]

    def read(self) -> NDArray[np.float32]:
        stored = np.fromfile(
            self.path, STORAGE[self.dtype], prod(self.shape), offset=self.offset_bytes
        ).reshape(self.shape)
        if self.dtype == "BF16":
            return (stored.astype(np.uint32) << 16).view(np.float32)
        return stored.astype(np.float32, copy=False)


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    file_bytes = path.stat().st_size
    damaged = CannotConvertError(f"{path.name} is damaged or cut short")
    with path.open("rb") as file:
        data_start = LENGTH_BYTES + int.from_bytes(file.read(LENGTH_BYTES), "little")
        if data_start > file_bytes:
            raise damaged
        try:
            header = msgspec.json.decode(file.read(data_start - LENGTH_BYTES), type=dict)
            header.pop("__metadata__", None)
            entries = msgspec.convert(header, dict[str, _Entry])
        except msgspec.DecodeError as error:
            raise damaged from error
    tensors = {}
    for name, entry in entries.items():
        if entry.dtype not in STORAGE:
            raise CannotConvertError(f"{name} is of type {entry.dtype}")
        start, end = entry.data_offsets
        size_bytes = prod(entry.shape) * np.dtype(STORAGE[entry.dtype]).itemsize
        if end - start != size_bytes or data_start + end > file_bytes:
            raise damaged
        tensors[name] = StoredTensor(path, data_start + start, entry.dtype, entry.shape)
    return tensors
