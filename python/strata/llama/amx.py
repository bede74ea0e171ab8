"""Some compilers, such as GCC 12.2, break llama.cpp's AMX code, which then ends the process.

So a build with AMX first multiplies two matrices in a process of its own, which runs this module.
"""

import ctypes
import logging
import os
import subprocess
import sys
from functools import cache
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, quantize

from strata.llama import ggml

log = logging.getLogger(__name__)

_TRIAL = (sys.executable, "-P", "-c", f"from {__name__} import multiply; multiply()")
_NAME = b"AMX"
_SIDE = 64


@cache
def avoid_faulty_amx() -> None:
    kernels = _kernels()
    if not kernels[0] or ggml.buffer_type_name(kernels[0]) != _NAME:
        return
    variables = os.environ | {"GGML_NO_BACKTRACE": "1"}
    if subprocess.run(_TRIAL, env=variables, capture_output=True).returncode == 0:
        return
    log.warning("running without AMX, since llama.cpp's compiler broke that code")
    # llama.cpp's only switch, --no-repack, would turn off the other fast kernels too.
    index = 0
    while kernels[index]:
        kernels[index] = kernels[index + 1]
        index += 1


def multiply() -> None:
    """With the CPU's best kernels. Raises, or dies, if they are faulty."""
    stored = GGMLQuantizationType.Q4_0
    ones = np.ones((_SIDE, _SIDE), np.float32)
    packed, result = quantize(ones, stored), np.zeros_like(ones)
    of_weights, of_rest = (ggml.new_arena(ggml.ArenaOptions(2**20, None, True)) for _ in range(2))
    weights = ggml.new_matrix(of_weights, stored, _SIDE, _SIDE)
    rows = ggml.new_matrix(of_rest, GGMLQuantizationType.F32, _SIDE, _SIDE)
    product, graph = ggml.multiply(of_rest, weights, rows), ggml.new_graph(of_rest)
    ggml.add_to_graph(graph, product)
    ggml.allocate(of_weights, _kernels()[0])
    ggml.allocate(of_rest, ggml.host_buffer_type())
    ggml.set_tensor(weights, packed.ctypes.data, 0, packed.nbytes)
    ggml.set_tensor(rows, ones.ctypes.data, 0, ones.nbytes)
    ggml.compute(ggml.start_backend(ggml.device_named(b"CPU"), None), graph)
    ggml.get_tensor(product, result.ctypes.data, 0, result.nbytes)
    np.testing.assert_allclose(result, _SIDE, rtol=0.01)


def _kernels() -> Any:
    """llama.cpp's own list of buffer types for repacked weights: the best first, null last."""
    cpu = ggml.device_named(b"CPU")
    address = ggml.backend_function(ggml.device_backend(cpu), b"ggml_backend_dev_get_extra_bufts")
    return ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(address)(cpu)
