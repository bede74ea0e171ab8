"""Prints the peak RAM of a full store of records, as a multiple of its bound.

Usage: records_ram.py fill|open FOLDER. A process of its own, so that the peak is the store's.
"""

import sys
from pathlib import Path

from strata.settings import MIB
from strata.store import RecordStore
from strata.store.records import store as records_module
from tests.store.fakes import add_record, settings_in, text

BOUND_BYTES = 48 * MIB


def peak_bytes():
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


def main(step, folder):
    records_module.RECORDS_BOUND_BYTES = BOUND_BYTES
    tokens, before = text(1, 400), peak_bytes()
    store = RecordStore(settings_in(Path(folder)))
    for n in range(20_000 if step == "fill" else 0):
        id = f"{n:016}"
        add_record(
            store, id, tokens, history=id.encode(), aliases=[f"call_{id}"], payload=bytes(1500)
        )
    print((peak_bytes() - before) / BOUND_BYTES)


if __name__ == "__main__":
    main(*sys.argv[1:])
