"""A process that restores a conversation under a cap on its memory: `FOLDER SNAPSHOTS`.

It prints the size of the conversation's state, the room that the cap left, and the tokens read.
"""

import re
import resource
import sys
from pathlib import Path

from strata.settings import MIB
from tests.engine.rig import Rig, join, words

ROOM_BYTES = 5 * MIB


def main(folder, snapshots):
    settings = {"cache_dir": folder, "cache_disk_mib": 64, "cache_ram_mib": 1}
    # The larger type makes for more state without a longer prefill.
    settings |= {"snapshots": snapshots, "cache_type_k": "f32", "cache_type_v": "f32"}
    long, short = words(2500, 1), words(20, 2)
    rig = Rig("attention", **settings)
    for prompt in (long, short):
        rig.submit(prompt)
        rig.wait()
    rig.engine.close()
    state_bytes = sum(path.stat().st_size for path in folder.rglob("*.state"))

    rig = Rig("attention", **settings)
    # A first restore starts the threads, whose stacks count.
    rig.submit(join(short, words(5, 3)), save_state=False)
    rig.wait()
    used_kib = int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    resource.setrlimit(resource.RLIMIT_DATA, (used_kib * 1024 + ROOM_BYTES, resource.RLIM_INFINITY))
    client = rig.submit(join(long, words(5, 3)), save_state=False)
    rig.wait()
    print(state_bytes, ROOM_BYTES, client.error or client.read)
    rig.engine.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
