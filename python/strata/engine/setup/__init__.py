"""All that runs once, before the loop: options, fitting, start-up checks and the summary."""
