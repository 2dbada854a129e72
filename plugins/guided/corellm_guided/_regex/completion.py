"""The shortest way to finish a text so that it matches a regex."""

from corellm_guided._regex.tree import Alt, Chars, Repeat, Seq, Tree, lengths

_PREFERRED = "a0A1"
_Places = dict[int, str]
"""How much of the prefix has been matched -> the shortest text that was added behind it."""


def complete(tree: Tree, prefix: str) -> str | None:
    return _advance(tree, prefix, {0: ""}).get(len(prefix))


def _advance(tree: Tree, prefix: str, places: _Places) -> _Places:
    if not places:
        return places
    if isinstance(tree, Seq):
        for item in tree.items:
            places = _advance(item, prefix, places)
        return places
    reached: _Places = {}
    if isinstance(tree, Alt):
        for item in tree.items:
            _keep_shorter(reached, _advance(item, prefix, places))
    elif isinstance(tree, Repeat):
        for _ in range(tree.least):
            places = _advance(tree.item, prefix, places)
        reached, count = dict(places), tree.least
        while places and count != tree.most:
            places = _keep_shorter(reached, _advance(tree.item, prefix, places))
            count += 1
    elif isinstance(tree, Chars) and tree.ranges:
        reached = {at + 1: "" for at in places if at < len(prefix) and prefix[at] in tree}
        if len(prefix) in places:
            reached.setdefault(len(prefix), places[len(prefix)] + _example(tree))
    return reached


def _keep_shorter(best: _Places, found: _Places) -> _Places:
    better = {at: text for at, text in found.items() if at not in best or len(text) < len(best[at])}
    best |= better
    return better


def _example(chars: Chars) -> str:
    lowest = [chr(max(low, 32)) for low, high in chars.ranges if high >= 32]
    return next(c for c in [*_PREFERRED, *lowest, chr(chars.ranges[0][0])] if c in chars)


def longest_detour(tree: Tree) -> int:
    """The most characters that the shortest completion of any prefix can have."""
    if isinstance(tree, Seq):
        worst = rest = 0
        for item in reversed(tree.items):
            worst = max(worst, longest_detour(item) + rest)
            rest += lengths(item)[0]
        return worst
    if isinstance(tree, Alt):
        return max(map(longest_detour, tree.items))
    if isinstance(tree, Repeat):
        return longest_detour(tree.item) + max(0, tree.least - 1) * lengths(tree.item)[0]
    return 1
