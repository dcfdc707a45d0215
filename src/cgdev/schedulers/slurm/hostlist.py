"""Slurm's lists, such as `gpu[01-16,20],login` or `/dev/nvidia[0-3]`. Bad ones raise ValueError."""

import re

MOST_NAMES = 1 << 20


def expand(text: str) -> list[str]:
    """The names in the order in which they are written."""
    names: list[str] = []
    for pieces in _patterns(text):
        stems = [pieces[0]]
        for ranges, literal in zip(pieces[1::2], pieces[2::2]):
            spans = _spans(ranges)
            if len(names) + len(stems) * sum(len(span) for span, _ in spans) > MOST_NAMES:
                raise ValueError(f"{text[:80]!r} stands for more than {MOST_NAMES} names")
            tails = [f"{number:0{width}}{literal}" for span, width in spans for number in span]
            stems = [stem + tail for stem in stems for tail in tails]
        names += stems
    return names


def contains(text: str, name: str) -> bool:
    """Match without expanding, since every job's start tests every node's line."""
    if "[" not in text:
        return name in text.replace(",", " ").split()
    return any(_matches(pieces, name) for pieces in _patterns(text))


def numbers(ranges: str) -> list[int]:
    """The numbers of a list like `0,2-3`."""
    return [int(number) for number in expand(f"[{ranges}]")] if ranges else []


def _matches(pieces: list[str], name: str) -> bool:
    if len(pieces) == 1 or not name.startswith(pieces[0]):
        return pieces == [name]
    rest = name[len(pieces[0]) :]
    spans = _spans(pieces[1])
    for length in range(1, len(rest) - len(rest.lstrip("0123456789")) + 1):
        number = int(rest[:length])
        fits = any(
            number in span and f"{number:0{width}}" == rest[:length] for span, width in spans
        )
        if fits and _matches(pieces[2:], rest[length:]):
            return True
    return False


def _patterns(text: str) -> list[list[str]]:
    """Split each name at its brackets. The pieces are text and ranges by turns, text first."""
    pattern = r"(?:[^\s,\[\]]+|\[[^\[\]]*\])+"
    if re.sub(pattern, "", text).replace(",", "").strip():
        raise ValueError(f"{text[:80]!r} has an unmatched bracket")
    return [re.split(r"[\[\]]", name) for name in re.findall(pattern, text)]


def _spans(ranges: str) -> list[tuple[range, int]]:
    spans = []
    for part in ranges.split(","):
        found = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", part)
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise ValueError(f"{part[:80]!r} is neither a number nor a range like 0-3")
        spans.append((range(int(found[1]), int(found[2] or found[1]) + 1), len(found[1])))
    return spans
