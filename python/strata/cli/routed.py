"""A worker of the router: `python -m strata.cli.routed PIPE [FOLDER]`, by descriptor."""

import os
import signal
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from strata.errors import StartupError, StrataError
from strata.monitor import configure_logging
from strata.system.children import prepare_to_serve, run_as_child
from strata.system.signals import on_stop_signals


def main(pipe: int, *_kept_open: int) -> None:
    prepare_to_serve()
    router = Connection(pipe)
    greeting = router.recv()
    # First, since llama.cpp looks for devices as it is imported.
    configure_logging(verbose=greeting.verbose)
    from strata.cli.orders import Orders

    # So that a conversion that is abandoned removes its files.
    on_stop_signals(signal.default_int_handler)
    orders = Orders(greeting)
    queue: SimpleQueue[tuple[str, tuple[Any, ...]]] = SimpleQueue()

    def obey(method: str, arguments: tuple[Any, ...]) -> None:
        try:
            result = getattr(orders, method)(*arguments)
        except StartupError as error:
            # As its plain kind, since the router must not import the module of another.
            result = StartupError(str(error))
        except StrataError as error:
            result = error
        router.send(result)

    def listen() -> None:
        """The pipe closes when the router ends, however it does."""
        try:
            with suppress(EOFError, OSError):
                while True:
                    order = router.recv()
                    obey(*order) if orders.is_serving else queue.put(order)
        finally:
            os._exit(1)

    threading.Thread(None, listen, "strata-lifeline", daemon=True).start()
    while not orders.is_serving:
        obey(*queue.get())
    orders.serve()


if __name__ == "__main__":
    run_as_child(main)
    # The next model waits for this one's memory, and all that matters is closed.
    os._exit(0)
