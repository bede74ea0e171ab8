"""A process that uses both stores as a server would: `worker.py FOLDER LAYOUT SEED ROUNDS`.

After each round it prints the record's id, and how many tokens it had to read again.
"""

import logging
import sys

from strata.store import Layout, RecordStore, StateStore
from tests.store.fakes import Chat, FakeEngine, add_record, settings_in


def main(folder, layout, seed, rounds):
    logging.basicConfig()
    settings = settings_in(folder, cache_ram_mib=1, cache_disk_mib=4)
    records = RecordStore(settings)
    engine = FakeEngine(StateStore(layout, b"model", settings), layout)
    print(len(records.under(b"h" * 16)), flush=True)
    chat, parent = Chat(seed), None
    for number in range(rounds):
        reread = chat.tool_round(engine)
        id = f"{seed}-{number}"
        add_record(records, id, chat.tokens, parent=parent)
        engine.store.idle()
        if parent is None:
            # Rounds come faster than a slow disk writes, so a kill might find no state saved.
            engine.store.wait_written()
        print(id, reread, flush=True)
        parent = id
    engine.store.close()
    records.close()


if __name__ == "__main__":
    main(sys.argv[1], Layout(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
