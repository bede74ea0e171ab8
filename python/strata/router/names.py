"""Which spellings name the same model. `strata connect` needs this without the HTTP stack."""


def loosely(name: str) -> str:
    """Ollama's clients add a tag."""
    return name.casefold().removesuffix(":latest")
