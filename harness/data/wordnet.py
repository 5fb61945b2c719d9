"""WordNet synonyms of a class name. A name whose meaning is in doubt gets none.

Importing nltk and loading WordNet take seconds, so `synonyms` does neither for a name that it has seen.
"""

import importlib.util
import json
import os
import sys
import zipfile
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from ..errors import UserError
from ..storage import remembered

INSTALL = "Install it with `pip install nltk && python -m nltk.downloader wordnet`."

# WordNet's groups of things that have a shape. "Tops" holds the broadest nouns, such as person and plant.
PHYSICAL = {f"noun.{group}" for group in ("Tops", "animal", "artifact", "body", "food", "object", "plant")}


def load() -> Any:
    try:
        from nltk.corpus import wordnet

        wordnet.ensure_loaded()
    except (ImportError, LookupError, OSError, zipfile.BadZipFile) as error:
        raise UserError(f"WordNet is missing or damaged. {INSTALL}") from error
    return wordnet


def lemmas(name: str) -> list[Any]:
    """One lemma for each meaning of a common noun, singular or plural. The most usual comes first."""
    wordnet = load()
    word = wordnet.morphy("_".join(name.lower().split()), "n") or ""
    return [lemma for lemma in wordnet.lemmas(word, "n") if not lemma.synset().instance_hypernyms()]


def is_physical(lemma: Any) -> bool:
    return lemma.synset().lexname() in PHYSICAL


def clear_sense(name: str) -> Any | None:
    """The usual sense of `name`, if that is a physical thing and no other physical thing competes with it."""
    meanings = lemmas(name)
    if not meanings or not is_physical(meanings[0]):
        return None
    usual, *rivals = filter(is_physical, meanings)
    # Counts are uses in WordNet's tagged texts. The added one keeps a handful of uses from deciding.
    if rivals and usual.count() < 5 * (1 + sum(rival.count() for rival in rivals)):
        return None
    return usual.synset()


def words(sense: Any | None) -> list[str]:
    """The words that usually mean `sense`: "auto" but not "machine" for a car. Capitals mark Latin names and brands."""
    names = sense.lemma_names() if sense else []
    return [name.replace("_", " ") for name in names if name.islower() and load().synsets(name, "n")[0] == sense]


def search_path() -> list[str]:
    """The folders in which nltk looks. It is asked only if it is imported already."""
    if nltk := sys.modules.get("nltk"):
        return [str(folder) for folder in nltk.data.path]
    parents = ["~", sys.prefix, f"{sys.prefix}/share", f"{sys.prefix}/lib"]
    if sys.platform == "win32":
        parents += [os.environ.get("APPDATA", "C:/"), "C:/", "D:/", "E:/"]
    else:
        parents += ["/usr/share", "/usr/local/share", "/usr/lib", "/usr/local/lib"]
    chosen = filter(None, os.environ.get("NLTK_DATA", "").split(os.pathsep))
    return list(map(os.path.expanduser, [*chosen, *(f"{parent}/nltk_data" for parent in parents)]))


def location() -> Path | None:
    """Where nltk would find WordNet."""
    if not importlib.util.find_spec("nltk"):
        return None
    places = (Path(folder, "corpora", name) for name in ("wordnet", "wordnet.zip") for folder in search_path())
    return next((place for place in places if os.access(place, os.R_OK)), None)


def synonyms(name: str) -> list[str]:
    """The words for the clear sense of `name`; none where WordNet is not installed."""
    if not (place := location()):
        return []
    # An edit to the rules in this file invalidates every entry. An entry is one word, hence the quoting.
    entry = remembered(name, [Path(__file__), place], lambda: quote(json.dumps(words(clear_sense(name)))))
    return json.loads(unquote(entry))
