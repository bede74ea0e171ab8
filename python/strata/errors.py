"""Failures that a user can act on. Each message is one clear line."""

SHUTTING_DOWN = "the server is shutting down"
TOO_MANY_WAITING = "too many requests are waiting; try again shortly"


class StrataError(Exception):
    """The base of every expected failure."""


class StartupError(StrataError):
    """A model, template, folder or flag that the server cannot start with."""


class InvalidRequestError(StrataError):
    """A request that cannot be served as it stands."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextOverflowError(StrataError):
    """A prompt that leaves no room for a reply."""

    def __init__(self, prompt_tokens: int, max_tokens: int) -> None:
        super().__init__(f"prompt is too long: {prompt_tokens} tokens > {max_tokens} maximum")
        self.prompt_tokens = prompt_tokens
        self.max_tokens = max_tokens


class OverloadedError(StrataError):
    """The queue is full, or the server is shutting down."""


class EngineError(StrataError):
    """llama.cpp failed while working on this request."""
