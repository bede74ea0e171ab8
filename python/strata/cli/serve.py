"""`strata serve`."""

import signal
import sys
from contextlib import suppress
from typing import Any

import click

from strata.cli.command import TYPED, log_notes, model_command
from strata.errors import StartupError
from strata.system.signals import IS_POSIX, on_stop_signals


@model_command
def serve(host: str, port: int, **options: Any) -> None:
    """Serve MODEL over OpenAI's and Anthropic's protocols.

    MODEL is a GGUF file, owner/repo[:quant] on Hugging Face, or a repository or folder of
    Llama, SmolLM3 or BERT safetensors. The default is unsloth/Qwen3.5-4B-GGUF:Q4_K_M.

    Several models share the port, and each request's `model` picks one.

    A command line for llama-server can be pasted: a flag that is not listed here is either
    accepted with a note, or refused with the reason.
    """
    if options["routing"].needs_router and not IS_POSIX:
        raise StartupError("several models, and --sleep-idle-seconds, need Linux, macOS or WSL")
    # Until there is state to save, a signal simply abandons the start.
    on_stop_signals(signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        from strata.cli.supervised import serve_here
        from strata.cli.supervisor import Supervisor
        from strata.monitor import configure_logging
        from strata.store.folders import lock_cache_folder
        from strata.system.listener import bind

        configure_logging(verbose=options["verbose"])
        log_notes()
        guarded = bool(options["api_keys"] or options["allow_no_key"])
        # First, so that a port in use does not come to light after a long download.
        with bind(host, port, loopback_only=not guarded) as listener:
            folder = lock_cache_folder(options["cache_dir"]) if options["cache_disk_mib"] else None
            options |= {"host": host, "port": listener.getsockname()[1]}
            if options["routing"].needs_router:
                from strata.router import server
                from strata.router.messages import CommandLine

                typed = click.get_current_context().meta[TYPED]
                return server.run(CommandLine(options, typed), listener, folder)
            if not IS_POSIX:
                # There a process cannot hand its port and its lock to another in this way.
                return serve_here(options, listener, folder)
            sys.exit(Supervisor(options, listener, folder).run())
