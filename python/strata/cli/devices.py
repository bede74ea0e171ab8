"""`--list-devices`."""

from collections.abc import Sequence

from strata.llama import gpu_backends
from strata.llama.devices import HOST, all_gpus
from strata.settings import MIB
from strata.system import machine
from strata.system.gpu_advice import unused_gpu


def device_lines(rpc_servers: Sequence[str]) -> list[str]:
    gpus = all_gpus(rpc_servers)
    host = f"{HOST}: {machine.available_cores()} cores ({machine.free_bytes() // MIB:,} MiB free)"
    advice = None if gpus else unused_gpu(gpu_backends())
    return [*map(str, gpus), host, *([advice] if advice else [])]
