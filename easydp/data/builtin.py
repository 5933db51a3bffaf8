"""Real English that needs no download: the prose of the Python reference, from the standard library."""

import re
import zlib
from functools import cache
from pydoc_data.topics import topics

HELD_OUT_ROWS = 100
_MIN_WORDS = 8
_NOT_PROSE = re.compile(r"::=|>>>|[-=*~^]{4}|^\s*[|#]|\s#\s|\S {3,}\S", re.MULTILINE)
_BULLET = re.compile(r"^\s*(\*|\d+\.|\[\d+\]) ")
_WORD = re.compile(r"\(?[A-Za-z][a-z-]*[.,;:)]*")


def python_docs() -> tuple[list[str], list[str]]:
    """Training and held-out paragraphs. They depend on the Python version and on nothing else."""
    train, held_out = _split()
    return list(train), list(held_out)


@cache
def _split() -> tuple[list[str], list[str]]:
    # Topics quote each other, at times with other punctuation, so paragraphs are compared by their letters.
    paragraphs: dict[str, str] = {}
    for name in sorted(topics):
        for block in re.split(r"\n\s*\n", topics[name]):
            if paragraph := _prose(block):
                paragraphs.setdefault(re.sub("[^a-z]", "", paragraph.lower()), paragraph)
    everything = "\n".join(paragraphs)
    shuffled = sorted(paragraphs, key=lambda letters: zlib.crc32(letters.encode()))
    held_out = set([letters for letters in shuffled if everything.count(letters) == 1][:HELD_OUT_ROWS])
    return (
        [paragraph for letters, paragraph in paragraphs.items() if letters not in held_out],
        [paragraph for letters, paragraph in paragraphs.items() if letters in held_out],
    )


def _prose(block: str) -> str | None:
    """The block on one line, or None if it is code, grammar, a table or a heading."""
    lines = _BULLET.sub(lambda bullet: " " * len(bullet[0]), block.strip("\n")).split("\n")
    if len(lines) > 1 and _indent(lines[0]) < _indent(lines[1]):
        lines = lines[1:]  # the term above a definition
    if _NOT_PROSE.search("\n".join(lines)) or len({_indent(line) for line in lines}) > 1:
        return None
    words = re.sub(r"(?<=\w-)\n +|(?<=\w-)\n", "", "\n".join(lines)).split()
    paragraph = " ".join(words)
    plain_words = sum(bool(_WORD.fullmatch(word)) for word in words)
    is_prose = len(words) >= _MIN_WORDS and plain_words > 0.6 * len(words)
    return paragraph if is_prose and paragraph.rstrip(')"').endswith((".", ":", "!", "?")) else None


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
