"""The HTTP server. Each protocol turns a body into a `Request`, and events into its format.

Thread: the event loop, which never waits for the model.
May import: service and all below it.
"""
