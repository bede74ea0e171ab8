"""The calls of ggml that llama-cpp-python does not bind."""

import sys
from ctypes import POINTER, Structure, c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint, c_void_p
from typing import Any

from llama_cpp import llama_cpp
from llama_cpp._ctypes_extensions import load_shared_library

if sys.platform == "win32":
    # There a library is loaded once for its name, and gives only its own functions.
    _registry, _base = (
        load_shared_library(name, llama_cpp._base_path) for name in ("ggml", "ggml-base")
    )
else:
    # A wheel has each library under several names, as copies. Opening one by another name than
    # llama.cpp did would load it again, with devices, buffer types and a log of its own.
    _registry = _base = llama_cpp._lib


class DeviceProperties(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("memory_free", c_size_t),
        ("memory_total", c_size_t),
        ("type", c_int),
        ("device_id", c_char_p),
        ("is_async", c_bool),
        ("has_host_buffer", c_bool),
        ("can_wrap_memory", c_bool),
        ("has_events", c_bool),
        ("can_map", c_bool),
        ("later_capabilities", c_bool * 64),
    )


class TensorOverride(Structure):
    _fields_ = (("pattern", c_char_p), ("buffer_type", c_void_p))


class HeaderOptions(Structure):
    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


class ArenaOptions(Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def _bind(library: Any, name: str, result: Any, *arguments: Any) -> Any:
    function = library[name]
    function.restype, function.argtypes = result, arguments
    return function


device_count = _bind(_registry, "ggml_backend_dev_count", c_size_t)
device = _bind(_registry, "ggml_backend_dev_get", c_void_p, c_size_t)
device_named = _bind(_registry, "ggml_backend_dev_by_name", c_void_p, c_char_p)
backend_named = _bind(_registry, "ggml_backend_reg_by_name", c_void_p, c_char_p)
backend_count = _bind(_registry, "ggml_backend_reg_count", c_size_t)
load_backends = _bind(_registry, "ggml_backend_load_all_from_path", None, c_char_p)
load_backend = _bind(_registry, "ggml_backend_load", c_void_p, c_char_p)
register_backend = _bind(_registry, "ggml_backend_register", None, c_void_p)

backend_name = _bind(_base, "ggml_backend_reg_name", c_char_p, c_void_p)
backend_function = _bind(_base, "ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
device_backend = _bind(_base, "ggml_backend_dev_backend_reg", c_void_p, c_void_p)
device_properties = _bind(
    _base, "ggml_backend_dev_get_props", None, c_void_p, POINTER(DeviceProperties)
)
device_buffer_type = _bind(_base, "ggml_backend_dev_buffer_type", c_void_p, c_void_p)
host_buffer_type = _bind(_base, "ggml_backend_cpu_buffer_type", c_void_p)
buffer_type_name = _bind(_base, "ggml_backend_buft_name", c_char_p, c_void_p)

start_backend = _bind(_base, "ggml_backend_dev_init", c_void_p, c_void_p, c_char_p)
new_arena = _bind(_base, "ggml_init", c_void_p, ArenaOptions)
new_matrix = _bind(_base, "ggml_new_tensor_2d", c_void_p, c_void_p, c_int, c_int64, c_int64)
multiply = _bind(_base, "ggml_mul_mat", c_void_p, c_void_p, c_void_p, c_void_p)
new_graph = _bind(_base, "ggml_new_graph", c_void_p, c_void_p)
add_to_graph = _bind(_base, "ggml_build_forward_expand", None, c_void_p, c_void_p)
allocate = _bind(_base, "ggml_backend_alloc_ctx_tensors_from_buft", c_void_p, c_void_p, c_void_p)
set_tensor = _bind(_base, "ggml_backend_tensor_set", None, c_void_p, c_void_p, c_size_t, c_size_t)
get_tensor = _bind(_base, "ggml_backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)
compute = _bind(_base, "ggml_backend_graph_compute", c_int, c_void_p, c_void_p)

open_header = _bind(_base, "gguf_init_from_file", c_void_p, c_char_p, HeaderOptions)
free_header = _bind(_base, "gguf_free", None, c_void_p)
find_key = _bind(_base, "gguf_find_key", c_int64, c_void_p, c_char_p)
key_type = _bind(_base, "gguf_get_kv_type", c_int, c_void_p, c_int64)
string_value = _bind(_base, "gguf_get_val_str", c_char_p, c_void_p, c_int64)
number_value = _bind(_base, "gguf_get_val_u32", c_uint, c_void_p, c_int64)
bool_value = _bind(_base, "gguf_get_val_bool", c_bool, c_void_p, c_int64)
array_length = _bind(_base, "gguf_get_arr_n", c_size_t, c_void_p, c_int64)
tensor_count = _bind(_base, "gguf_get_n_tensors", c_int64, c_void_p)
tensor_name = _bind(_base, "gguf_get_tensor_name", c_char_p, c_void_p, c_int64)
tensor_bytes = _bind(_base, "gguf_get_tensor_size", c_size_t, c_void_p, c_int64)
