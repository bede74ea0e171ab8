"""`strata doctor`: checks of the installation or of a model, which end with a verdict.

Findings go to standard output, and the steps to the log.
"""

from typing import Any

import click

from strata.cli.command import log_notes, model_command, settings_from
from strata.monitor import configure_logging


@model_command
def doctor(**options: Any) -> None:
    """Check the installation or, given a MODEL, that it works on this machine.

    Without a MODEL nothing is downloaded. With one, cached state must give the right logits,
    and the model is asked to call a tool. The exit status is 1 if it should not be served.
    """
    if options["routing"].has_several:
        raise click.UsageError("name one model")
    configure_logging(verbose=options["verbose"])
    log_notes()
    # Only now, since llama.cpp looks for devices as it is imported, and may fail to load.
    if options["model"] is None:
        from strata.cli.doctor.installation import check_installation

        check_installation(options["cache_dir"], options["rpc"])
    else:
        from strata.cli.doctor.model import check_model

        check_model(settings_from(**options))
