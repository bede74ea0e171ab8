import subprocess
from dataclasses import dataclass

import pytest

from strata.llama.devices import all_gpus
from tests.support.process import STRATA, environment
from tests.support.stand_in import stand_in


@dataclass
class Device:
    """How another process gets a device: this machine's GPU, or else a stand-in."""

    name: str
    flags: tuple[str, ...]
    variables: dict[str, str]

    def run(self, *words, program=STRATA):
        command = [*program, *map(str, words), *self.flags]
        env = environment(self.variables)
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)


@pytest.fixture(scope="module")
def device(tmp_path_factory):
    folder = {"STRATA_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}
    if real := [gpu.name for gpu in all_gpus() if gpu.backend != "RPC"]:
        yield Device(real[0], ("--device", real[0]), folder)
        return
    with stand_in() as remote:
        yield Device("RPC0", ("--rpc", remote.address), remote.variables | folder)
