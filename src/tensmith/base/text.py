"""Makes names from a user's model safe to show."""


def printable(text: str) -> str:
    """Control characters become escapes, so that a terminal does not obey them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
