"""Users' text on a terminal."""


def printable(text: str) -> str:
    """Escapes control and direction characters, so that text can't move the cursor or fake a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
