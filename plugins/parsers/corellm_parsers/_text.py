from collections.abc import Collection


def undecided_from(text: str, markers: Collection[str]) -> int:
    """Where the ending of `text` begins that more text could turn into one of `markers`."""
    for at in range(max(0, len(text) - max(map(len, markers)) + 1), len(text)):
        if any(marker.startswith(text[at:]) for marker in markers):
            return at
    return len(text)
