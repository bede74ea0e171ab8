"""The devices beside the CPU that this build of llama.cpp can use. All are called GPUs here."""

import ctypes
import os
from collections.abc import Sequence
from dataclasses import dataclass

from strata.errors import StartupError
from strata.llama import ggml
from strata.llama.log import Transcript
from strata.settings import MIB, Settings
from strata.system import machine

HOST = "CPU"
_DISCRETE, _INTEGRATED = 1, 2

_connected: set[str] = set()


@dataclass(frozen=True)
class Gpu:
    handle: int
    name: str
    description: str
    backend: str
    # What llama.cpp's log calls its memory.
    buffer_name: str
    # The same for one card under two back ends.
    identity: str
    is_integrated: bool
    free_bytes: int
    total_bytes: int
    # It reads pinned RAM at the speed of its link, and borrows the weights there for a long batch.
    uploads: bool = False
    can_map: bool = True

    @property
    def shares_ram(self) -> bool:
        """One with more than the system has was given its own by the firmware."""
        is_apart = self.total_bytes > machine.total_bytes()
        return (self.is_integrated or self.backend == "MTL") and not is_apart

    def __str__(self) -> str:
        free, total = self.free_bytes // MIB, self.total_bytes // MIB
        return f"{self.name}: {self.description} ({total:,} MiB, {free:,} MiB free)"


def all_gpus(rpc_servers: Sequence[str] = ()) -> list[Gpu]:
    for server in rpc_servers:
        _connect(server)
    found = (_describe(ggml.device(index)) for index in range(ggml.device_count()))
    return [gpu for gpu in found if gpu]


def chosen_gpus(settings: Settings) -> list[Gpu]:
    """In the order in which they take the layers."""
    gpus = all_gpus(settings.rpc)
    if not settings.device:
        chosen = _usual(gpus)
    elif settings.device == ("none",):
        chosen = []
    else:
        chosen = [named(name, gpus, "--device") for name in settings.device]
    if settings.split_mode != "none" or not chosen:
        return chosen
    if settings.main_gpu >= len(chosen):
        raise StartupError(f"--main-gpu must be below {len(chosen)}; see --list-devices")
    return [chosen[settings.main_gpu]]


def named(name: str, gpus: Sequence[Gpu], flag: str) -> Gpu:
    for gpu in gpus:
        if name.upper() in (gpu.name.upper(), gpu.buffer_name.upper()):
            return gpu
    known = ", ".join(gpu.name for gpu in gpus) or "only the CPU"
    raise StartupError(f"{flag} names {name!r}, but this build of llama.cpp finds {known}")


def _usual(gpus: Sequence[Gpu]) -> list[Gpu]:
    """As in llama-server: remote ones first, and an integrated one only if there is no other."""
    cards: dict[str, Gpu] = {}
    for gpu in gpus:
        if gpu.backend != "RPC":
            cards.setdefault(gpu.identity, gpu)
    discrete = [gpu for gpu in cards.values() if not gpu.is_integrated]
    return [gpu for gpu in gpus if gpu.backend == "RPC"] + (discrete or list(cards.values())[:1])


def _describe(handle: int) -> Gpu | None:
    properties = ggml.DeviceProperties()
    ggml.device_properties(handle, properties)
    if properties.type not in (_DISCRETE, _INTEGRATED):
        return None
    return Gpu(
        handle,
        name=properties.name.decode(),
        description=properties.description.decode(errors="replace"),
        backend=ggml.backend_name(ggml.device_backend(handle)).decode(),
        buffer_name=ggml.buffer_type_name(ggml.device_buffer_type(handle)).decode(),
        identity=(properties.device_id or properties.name).decode(),
        is_integrated=properties.type == _INTEGRATED,
        free_bytes=properties.memory_free,
        total_bytes=properties.memory_total,
        uploads=properties.has_host_buffer and properties.type == _DISCRETE,
        can_map=properties.can_map,
    )


def _connect(server: str) -> None:
    if server in _connected:
        return
    if not ggml.backend_named(b"RPC") and (plug_in := os.environ.get("GGML_BACKEND_PATH")):
        ggml.load_backend(os.fsencode(plug_in))
    if not (backend := ggml.backend_named(b"RPC")):
        raise StartupError("this build of llama.cpp has no --rpc: use `make run BACKEND=rpc`")
    address = ggml.backend_function(backend, b"ggml_backend_rpc_add_server")
    with Transcript(quiet=True) as said:
        remote = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(address)(server.encode())
    if not remote:
        raise StartupError(f"cannot use the RPC server {server}: {said.reason}")
    ggml.register_backend(remote)
    _connected.add(server)
