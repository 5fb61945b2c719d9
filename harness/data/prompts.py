"""The sentences that describe each class: shipped, the user's own, or a template filled with synonyms."""

import json
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..errors import UserError
from ..terminal import say
from . import wordnet

SHIPPED = Path(__file__).parents[2] / "prompts"
TEMPLATE = "A 3D point cloud of a {}"
PER_CLASS = 7  # Table 1
FORMAT = 'Expected UTF-8 JSON like {"chair": ["A 3D point cloud of a seat with four legs"]}.'


def class_prompts(classes: Sequence[str], shipped: str | None, source: str = "shipped") -> list[list[str]]:
    """The sentences of each class, in order.

    `shipped` names the data set's list in SHIPPED, or is None for a user's own classes.
    `source` is "shipped", "template", "wordnet" or the path of a JSON file.
    """
    if source == "template":
        return [[TEMPLATE.format(spoken(name))] for name in classes]
    known: dict[str, list[str]] = {}
    if source == "wordnet":
        if not wordnet.location():
            raise UserError(f"The prompt source 'wordnet' needs WordNet. {wordnet.INSTALL}")
    elif source != "shipped":
        known = user_prompts(Path(source), classes)
    elif shipped:
        known = by_key(read_prompts(SHIPPED / f"{shipped}.json"))
    return [known.get(key(name)) or from_wordnet(name, classes) for name in classes]


def spoken(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").split())


def key(name: str) -> str:
    """What spellings of one name have in common."""
    return unicodedata.normalize("NFKC", spoken(name)).casefold()


def by_key(prompts: dict[str, list[str]]) -> dict[str, list[str]]:
    return {key(name): sentences for name, sentences in prompts.items()}


def terms(name: str, words: Iterable[str], classes: Sequence[str]) -> list[str]:
    """A class's own name, then those of `words` that name no class. `bat_(animal)` claims "bat"."""
    taken = {key(other).partition(" (")[0] for other in classes}
    return [spoken(name), *(word for word in words if key(word) not in taken)]


def from_wordnet(name: str, classes: Sequence[str]) -> list[str]:
    return [TEMPLATE.format(term) for term in terms(name, wordnet.synonyms(key(name)), classes)[:PER_CLASS]]


def user_prompts(path: Path, classes: Sequence[str]) -> dict[str, list[str]]:
    if not path.exists():
        raise UserError(f"No prompt file {path}. Give the path of a JSON file, or shipped, template or wordnet.")
    known = by_key(read_prompts(path))
    missing = [name for name in classes if key(name) not in known]
    if len(missing) == len(classes):
        raise UserError(f"{path} matches no class. Its keys must be class names: {some(classes)}.")
    if missing:
        say(f"{path} has no prompts for {some(missing)}; using the template there.")
    return known


def some(names: Sequence[str], limit: int = 8) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def read_prompts(path: Path) -> dict[str, list[str]]:
    try:
        # An object arrives as a tuple of pairs, in which a repeated key stays visible.
        pairs = json.loads(path.read_text(encoding="utf-8-sig"), object_pairs_hook=tuple)
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {error}. {FORMAT}") from error
    if not isinstance(pairs, tuple):
        raise UserError(f"{path} is not a JSON object. {FORMAT}")
    prompts, seen = {}, set()
    for name, value in pairs:
        sentences = value if isinstance(value, list) else [value]
        if key(name) in seen:
            raise UserError(f"{path} lists {name!r} twice. Merge the two entries.")
        if not sentences:
            raise UserError(f"{path} gives {name!r} an empty list. Add a sentence or remove the entry.")
        if not all(isinstance(sentence, str) and sentence.strip() for sentence in sentences):
            raise UserError(f"{path} gives {name!r} something that is not a sentence. {FORMAT}")
        seen.add(key(name))
        prompts[name] = sentences
    return prompts
