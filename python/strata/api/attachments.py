"""An image's file in a request, which is always in base64."""

_STANDARD_ALPHABET = str.maketrans("-_", "+/", " \t\r\n")


def base64_in(url: str) -> str | None:
    if url[:5].lower() == "data:":
        head, _, data = url.partition(",")
        return data if head.lower().endswith("base64") else None
    # Bare base64, of a PNG, JPEG, WebP or GIF.
    return url if url.startswith(("iVBOR", "/9j/", "UklGR", "R0lGOD")) else None


def in_one_spelling(data: str) -> str:
    """So that a file has one digest. Most come in it, and looking is faster than translating."""
    if data.isascii() and any(character in data for character in "-_ \t\r\n"):
        data = data.translate(_STANDARD_ALPHABET)
    return data.rstrip("=")
