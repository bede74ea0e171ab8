"""llama.cpp's quantiser, in a process of its own.

It runs for minutes and cannot be interrupted, and Ctrl-C would be lost in its log callback.
"""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import llama_cpp

from strata.errors import StartupError
from strata.llama.log import Transcript
from strata.system.machine import available_cores


def quantize(source: Path, target: Path, file_type: int) -> None:
    command = [sys.executable, "-P", "-m", __name__, str(source), str(target), str(file_type)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"it ended with {done.returncode}"
        raise StartupError(f"llama.cpp could not quantise the model: {reason}")


def _main(source: str, target: str, file_type: str) -> None:
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.nthread = int(file_type), available_cores()
    paths = os.fsencode(source), os.fsencode(target)
    with Transcript(quiet=True) as said:
        if llama_cpp.llama_model_quantize(*paths, ctypes.pointer(params)):
            sys.exit(said.reason)


if __name__ == "__main__":
    _main(*sys.argv[1:])
