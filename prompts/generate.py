"""Write prompts as the paper does: WordNet synonyms of each class, then a sentence for each from a chat model.

Example: python -m refine3d.prompts.generate --classes mug crane --senses crane crane.n.04 --out mine.json
"""

import json
import re
import sys
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Literal

import torch
import tyro
from tqdm import tqdm

from refine3d.harness.data import wordnet
from refine3d.harness.data.prompts import PER_CLASS, TEMPLATE, key, read_prompts, terms
from refine3d.harness.errors import UserError
from refine3d.harness.storage import write_text
from refine3d.harness.terminal import say


@dataclass
class Options:
    out: Path
    """The JSON file to write, for `--prompts FILE`."""
    classes: tuple[str, ...] = ()
    """Class names."""
    classes_from: Path | None = None
    """A prompt file whose class names to use."""
    senses: dict[str, str] = field(default_factory=dict)
    """Pairs of a class and its WordNet sense, such as `plant plant.n.02`."""
    model: str = "Qwen/Qwen2.5-7B-Instruct"
    """A Hugging Face chat model, or its folder."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is the checkpoint's own. Most CPUs are faster in float32."""
    per_class: int = PER_CLASS
    """Sentences per class. Synonyms repeat where there are fewer."""
    max_new_tokens: int = 24
    batch_size: int = 16
    seed: int = 1


def class_names(options: Options) -> list[str]:
    classes = [*options.classes, *(read_prompts(options.classes_from) if options.classes_from else ())]
    keys = {key(name) for name in classes}
    if not classes or "" in keys:
        raise UserError("Name the classes with --classes or --classes-from.")
    if len(keys) < len(classes):
        raise UserError("A class is named twice. Case and underscores do not tell names apart.")
    if strays := [name for name in options.senses if key(name) not in keys]:
        raise UserError(f"--senses names {', '.join(strays)}, which is not among the classes.")
    return classes


def choose_sense(name: str, pinned: str | None) -> Any | None:
    """The pinned sense, else the clear one. A name in doubt gets none, and its candidates are listed."""
    corpus = wordnet.load()
    if pinned:
        if not re.fullmatch(r".+\.n\.0*[1-9]\d*", pinned):
            raise UserError(f"{pinned!r} is not a noun sense. Write it like plant.n.02.")
        from nltk.corpus.reader.wordnet import WordNetError

        try:
            return corpus.synset(pinned)
        except WordNetError as error:
            raise UserError(f"WordNet has no sense {pinned}: {error}.") from error
    sense = wordnet.clear_sense(key(name))
    if not sense:
        say(f"{name}: no synonyms unless --senses pins a sense")
        for lemma in filter(wordnet.is_physical, wordnet.lemmas(key(name))):
            say(f"    {lemma.synset().name()}: {lemma.synset().definition()}")
    return sense


def conversation(term: str, sense: Any | None) -> list[dict[str, str]]:
    """A request and the opening of its answer, which holds even a small model to the style of Table 15."""
    meaning = f" ({sense.definition()})" if sense else ""
    return [
        {
            "role": "user",
            "content": f"Describe the visible shape and parts of a {term}{meaning} in one short sentence.",
        },
        {"role": "assistant", "content": f"{TEMPLATE.format(term)} with"},
    ]


def complete(chats: list[list[dict[str, str]]], options: Options) -> list[str]:
    """Let the model finish the first sentence of each answer."""
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ImportError as error:
        raise UserError("Generating prompts needs transformers. Install it with `pip install transformers`.") from error
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(options.model, padding_side="left")
        texts = tokenizer.apply_chat_template(chats, tokenize=False, continue_final_message=True)
        model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    except (ImportError, OSError, ValueError) as error:
        raise UserError(f"Cannot load {options.model} as a chat model. Check --model.\n{error}") from error
    model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    torch.manual_seed(options.seed)

    endings = []
    for start in tqdm(range(0, len(texts), options.batch_size), desc="sentences", unit="batch"):
        batch = texts[start : start + options.batch_size]
        inputs = tokenizer(batch, padding=True, add_special_tokens=False, return_tensors="pt").to(model.device)
        tokens = model.generate(
            inputs.input_ids,
            attention_mask=inputs.attention_mask,
            max_new_tokens=options.max_new_tokens,
            do_sample=True,
            temperature=0.7,
            pad_token_id=tokenizer.pad_token_id,
        )
        endings += tokenizer.batch_decode(tokens[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    return [f"{chat[-1]['content']} {first_sentence(ending)}" for chat, ending in zip(chats, endings, strict=True)]


def first_sentence(text: str) -> str:
    return re.split(r"[.!?](?!\w)|\n", text.strip())[0].rstrip(" ,;:")


def generate(options: Options) -> None:
    classes = class_names(options)
    if min(options.per_class, options.max_new_tokens, options.batch_size) < 1:
        raise UserError("--per-class, --max-new-tokens and --batch-size must be at least 1.")
    if options.out.exists():
        raise UserError(f"{options.out} exists. Remove it or choose another --out.")

    pinned = {key(name): sense for name, sense in options.senses.items()}
    chats = []
    for name in classes:
        sense = choose_sense(name, pinned.get(key(name)))
        words = terms(name, wordnet.words(sense), classes)
        chats += [conversation(word, sense) for word in islice(cycle(words), options.per_class)]

    sentences = iter(complete(chats, options))
    prompts = {name: list(islice(sentences, options.per_class)) for name in classes}
    write_text(options.out, json.dumps(prompts, indent=2, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    try:
        generate(tyro.cli(Options, description=__doc__))
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
