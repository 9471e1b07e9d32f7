"""Escaping of untrusted text for display."""


def escape_control_characters(text: str) -> str:
    """Escape control and bidirectional characters, which could alter a terminal or a page."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() else char.encode("unicode_escape").decode() for char in text
    )
