"""The words by which a statement may name the player and each kind of object."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

PLAYER = "player"
NEGATION = re.compile(r"\b(?:no|not|none|never|neither|nor|without|avoid\w*)\b|n't")
_PLAYER_WORDS = ("player", "agent", "character", "i", "me", "my", "you", "your", "we", "us")


def plural(word: str) -> str:
    if word.endswith(("x", "ch", "sh", "ss")):
        return word + "es"
    if re.search("[^aeiou]y$", word):
        return word[:-1] + "ies"
    return word if word.endswith("s") else word + "s"


@dataclass(frozen=True, eq=False)
class Names:
    """`pattern` matches any name in normalised text, and `kinds` maps it to its kind."""

    pattern: str
    kinds: Mapping[str, str]


def any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of `words` that fits, which never matches if there are none."""
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"


def normalise(text: str) -> str:
    return text.lower().replace("_", " ").replace("-", " ")


@lru_cache(maxsize=256)
def names_for(synonyms: tuple[tuple[str, tuple[str, ...]], ...]) -> Names:
    """The names for (kind, its other words) pairs, in the singular and the plural."""
    kinds = dict.fromkeys(_PLAYER_WORDS, PLAYER)
    words = {normalise(word): kind for kind, others in synonyms for word in (*others, kind)}
    for word, kind in words.items():
        kinds[plural(word)] = kinds[word.removesuffix("s") or word] = kind
    kinds.update(words)
    return Names(rf"(?<![a-z])(?:{any_of(kinds)})(?![a-z])", kinds)
