"""The model that `load` and `fit` give: a backbone, and whatever a recipe has learned on top of it."""

import copy
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import refine3d
from refine3d import Encoder, Shots

from ..renders import library
from . import devices, recipes, settings
from .backbones import Backbone
from .clouds import Handling, signatures_of, twins
from .data import prompts
from .data.datasets import Own
from .data.listing import Entry, Listing
from .data.own_files import OwnFiles
from .data.task import Objects, Part, Past, Task, folds_of, handling_of
from .errors import UserError
from .quick import Quick
from .recipes import Learned, Lesson, Question, Recipe, head, poses
from .recipes.paper import Verdict
from .runs import Results, familiarity, folder, identity, inference, output
from .runs.journal import Journal
from .runs.predictions import Rows
from .storage import digest
from .terminal import say

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(eq=False, repr=False)
class Model:
    """Three encoders into one space. Every embedding has unit length, so a dot product is a cosine similarity."""

    backbone: Backbone
    config: Recipe
    learned: Learned
    taught: Sequence[str] = ()  # the classes that had shots
    results: Results | None = None  # of its run, if it has one
    known: dict[str, Tensor] = field(default_factory=dict)  # of its classes and shots: see `trained`

    def __repr__(self) -> str:
        if not self.results:
            return f"Model({self.backbone.name})"
        recipe, shots = self.results["setting"].get("recipe", "paper"), len(self.results["shots"]["ids"])
        return f"Model({self.backbone.name}, {recipe} on {shots} shots of {prompts.some(self.classes, 4)})"

    @property
    def encoder(self) -> Encoder:
        return self.learned.encoder

    @property
    def classes(self) -> list[str]:
        return list(self.results["prompts"]) if self.results else []

    # Embeddings.

    @torch.no_grad()
    def encode_points(self, clouds: Tensor) -> Tensor:
        """(B, N, 3) or with colours (B, N, 6), y up -> (B, D). A cloud that is not in the unit ball is put there."""
        return self._running().encoder(inference.checked(clouds, self.backbone.device))

    def encode_text(self, sentences: Sequence[str]) -> Tensor:
        return self.backbone.towers.encode_text(sentences)

    def encode_image(self, images: Sequence["Image"]) -> Tensor:
        return self.backbone.towers.encode_image(images)

    def encode_classes(self, prompts: Sequence[Sequence[str]]) -> Tensor:
        z = self.encode_text([sentence for sentences in prompts for sentence in sentences])
        return refine3d.class_embeddings(z.split([len(sentences) for sentences in prompts]))

    def embed(self, shapes: Sequence[Any], **flags: Any) -> np.ndarray:
        """(B, D): what the `embed` command writes for these files or raw arrays. The keywords are its flags."""
        options = settings.from_keywords(settings.Reading, flags, "embed")
        return np.concatenate([z for _, z in self.embedded(self.reader(shapes, options))])

    def embedded(self, reader: inference.Reader) -> Iterator[tuple[inference.Batch, np.ndarray]]:
        encoder = self._running().encoder
        for batch in self._batches(reader):
            views = [batch.objects.clouds]
            if reader.handling.up == "any" or not self.learned.upright:
                views = [poses.flipped(poses.principal(views[0]), signs) for signs in poses.FLIPS]
            with torch.no_grad():
                z = F.normalize(torch.stack([encoder(each) for each in views]).sum(0), dim=1)
            yield batch, z.cpu().numpy()

    # Answers.

    def predict(self, shapes: Sequence[Any], **flags: Any) -> list[dict[str, Any]]:
        """Name the object in each file or raw array. The keywords are the flags of the command, such as classes."""
        options = settings.from_keywords(settings.Labelling, flags, "predict")
        return [each.record for each in self.labelled(self.reader(shapes, options), options)]

    def score(self, shapes: Any, labels: Any = None, **flags: Any) -> float:
        """The share of the shapes that get their label, from 0 to 1. They come as for `fit`."""
        sources, names = inference.labelled_sources(shapes, labels)
        classes = {prompts.key(name): name for name in [*self.classes, *names]}
        answers = self.predict(sources, **{"classes": list(classes.values())} | flags)
        right = [prompts.key(each["label"]) == prompts.key(name) for each, name in zip(answers, names, strict=True)]
        return sum(right) / len(right)

    def reader(self, shapes: Sequence[Any], options: settings.Reading) -> inference.Reader:
        config, past = self.asked(options)
        return inference.Reader(shapes, config.points or self.backbone.points, handling_of(config, past))

    def _batches(self, reader: inference.Reader) -> Iterator[inference.Batch]:
        """A model that takes any pose has no up axis to report, or to be unsure of."""
        for batch in reader.batches(self.backbone.device):
            if not self.learned.upright:
                batch = batch._replace(clouds=[replace(cloud, up="any", unsure=False) for cloud in batch.clouds])
            yield batch

    def labelled(self, reader: inference.Reader, options: settings.Labelling) -> Iterator[inference.Labelled]:
        config, past = self.asked(options)
        names, sentences = inference.classes_and_prompts(options.classes, config, past)
        z_text = self.described(names, self.encode_classes(sentences))
        for batch in self._batches(reader):
            verdict = self.answer(batch.objects, names, z_text, config)
            unknown = familiarity.unknown(verdict.z_untuned, batch.objects, self.known)
            answers = inference.labelled(batch, names, verdict.probabilities, unknown)
            for place, answer in zip(batch.places, answers, strict=True):
                if options.pictures:
                    output.draw(answer, place, Path(options.pictures))
                yield answer

    def asked(self, options: Any) -> tuple[Recipe, Past | None]:
        """The model's settings with those that the user gave in their place, and what it remembers of its task."""
        config = settings.checked(self.config, **{"up": None} | settings.given(options))
        if not self.results:
            return config, None
        results, signatures = self.results, self.known.get("signatures")
        anew = getattr(options, "prompts", None) and Path(config.prompts).is_file()  # a file that is named is read
        return config, Past(
            None if anew else results["config"]["prompts"],
            results["prompt_list"],
            results["prompts"],
            Handling.stored(results["handling"]),
            results["shots"]["ids"],
            self._shot_classes(),
            None if signatures is None else signatures.numpy(),
        )

    @torch.no_grad()
    def described(self, names: list[str], z_text: Tensor) -> Tensor:
        return self.config.describe(self._running(), names, z_text, self.backbone.towers)

    @torch.no_grad()
    def answer(self, objects: Objects, names: list[str], z_text: Tensor, config: Recipe) -> Verdict:
        if config.up == "any" and self.learned.upright:
            raise UserError("This model knows only upright objects. Leave out --up any, or give it to `train` too.")
        label_of = {prompts.key(name): label for label, name in enumerate(self.taught)}
        taught = torch.tensor([label_of.get(prompts.key(name), -1) for name in names])
        question = Question(objects.clouds, z_text, taught, objects.radii, self.untuned, self._frozen)
        answer = config.answer(self._running(), question)
        if isinstance(answer, Verdict):
            return answer
        return Verdict(*answer, self.untuned(poses.stood(objects.clouds, self.learned.upright)))

    @cached_property
    def untuned(self) -> Quick:
        return Quick(self.backbone.build() if self.taught else self.encoder, self.backbone.precision)

    @cached_property
    def _frozen(self) -> int | None:
        """How many blocks come before the first that tuning changed. None if it changed anything but blocks."""
        blocks = [re.match(r"blocks\.(\d+)\.", key) for key in (self._changed() if self.taught else ())]
        return min((int(b[1]) for b in blocks if b), default=len(self.encoder.blocks)) if all(blocks) else None

    def _changed(self) -> dict[str, Tensor]:
        """The encoder's tensors that are no longer the backbone's."""
        state, original = self.encoder.state_dict(), self.backbone.state
        if strays := state.keys() ^ original.keys():
            raise UserError(f"The encoder differs from the backbone's in {min(strays)}. Put that in Learned.tensors.")
        return {key: value for key in state if not (value := state[key].cpu()).equal(original[key])}

    def _shot_classes(self) -> list[str]:
        """A user's shots are in the order of their classes."""
        return [name for name, each in (self.results or {}).get("classes", {}).items() for _ in range(each["shots"])]

    def _running(self) -> Learned:
        return replace(self.learned, encoder=Quick(self.encoder, self.backbone.precision))

    # Learning.

    @head.remembering()
    def fit(self, shapes: Any, labels: Any = None, *, recipe: str | type = "plus", **flags: Any) -> "Model":
        """A new model that knows these classes. The keywords are the flags of `train`, and every shape is a shot.

        The shapes are files, raw arrays or tensors. Without `labels`, they are a Dataset of (cloud, label).
        """
        if self.taught or self._changed():
            raise UserError(f"fit starts from an untouched backbone: refine3d.load({self.backbone.name!r}).fit(...).")
        if misplaced := flags.keys() & {"backbone", "precision", "data", "protocol", "split", *settings.PLACES}:
            raise UserError(f"fit takes no {', '.join(sorted(misplaced))}. See `load`, `save` and `train`.")
        sources, names = inference.labelled_sources(shapes, labels)
        spelling = {prompts.key(name): name for name in reversed(names)}
        classes, names = sorted(spelling.values(), key=str.casefold), [spelling[prompts.key(name)] for name in names]
        if len(classes) < 2:
            raise UserError(f"Every label is {classes[0]!r}. A model needs two or more classes.")
        opened = {name: getattr(self.config, name) for name in ("backbone", "data_root", "precision", "points")}
        flags = opened | {"data": "fit", "shots": max(Counter(names).values())} | flags
        kind = recipes.named(recipe) if isinstance(recipe, str) else recipe
        config = settings.checked(recipes.as_recipe(settings.from_keywords(kind, flags, "fit")))
        entries = [Entry(str(place), source, classes.index(names[place])) for place, source in enumerate(sources)]
        options = config.points or self.backbone.points, handling_of(config, None), getattr(config, "use_size", False)
        task = Task(config, True, data=Own(lambda: OwnFiles(Listing("the list", classes, entries), *options)))
        model = self.trained(config, task, identity.describe(config, task, self.backbone), Journal())
        if model.learned.chosen:
            say(model.learned.chosen)
        return model

    def trained(self, config: Recipe, task: Task, about: Results, journal: Journal) -> "Model":
        """A model of the task's shots, with all that it needs to stand alone. `about` describes its run."""
        if codes := task.codes:
            alone = "The shots alone describe the classes. " * isinstance(config, recipes.Plus)
            say(f"Names such as {codes[0]!r} mean nothing to the text encoder. {alone}--prompts FILE describes them.")
        model, shots, towers = self.taught_by(config, task, task.shots, journal), task.shots, self.backbone.towers
        seconds = {"train": time.perf_counter() - journal.started}
        objects = shots.objects(self.backbone.device)
        sentences = towers.encode_text([each for group in task.sentences for each in group]).cpu()
        features = head.features_of(model.untuned, objects.clouds, 1, model.learned.upright, config)
        z = features[:, 0, -sentences.shape[1] :]
        model.known = familiarity.fit(z, shots.labels, objects if task.sized else None) | {"sentences": sentences}
        if shots.files:
            model.known["signatures"] = torch.from_numpy(twins.unplaced(signatures_of(shots.files)))
        model.results = about | journal.results() | recipes.needed_to_answer(config)
        model.results |= Rows().results(task.classes, [shots.classes[label] for label in shots.labels.tolist()])
        model.results |= {
            "hashes": about["hashes"] | {"encoder": self.backbone.encoder_identity, "towers": towers.identity},
            "seconds": seconds,
            "shots": {"indices": shots.indices, "ids": shots.ids},
            "taught": model.taught,
            "upright": model.learned.upright,
            "chosen": model.learned.chosen,
            "handling": asdict(task.handling),
            "prompt_list": task.data.prompts,
            "prompts": dict(zip(task.classes, task.sentences, strict=True)),
        }
        return model

    def taught_by(self, config: Recipe, task: Task, shots: Part, journal: Journal) -> "Model":
        backbone, (present, labels) = self.backbone, shots.labels.unique(return_inverse=True)
        if config.up == "any" and not isinstance(config, recipes.Plus):
            raise UserError(f"The recipe {config.recipe} needs upright objects. --up any needs --recipe plus.")
        names, z_text = [shots.classes[c] for c in present.tolist()], self.encode_classes(shots.prompts)[present]
        z_image = library.embeddings(shots.dense(), config.renders, config.renderer, backbone) if config.alpha else None
        backbone.towers.unload()
        clouds, radii = shots.objects(backbone.device)
        lesson = Lesson(
            encoder=Quick(copy.deepcopy(self.encoder), backbone.quick),
            shots=Shots(clouds, labels.to(backbone.device), z_text, z_image),
            epochs=journal.epochs,
            folds=folds_of(labels, shots.groups),
            names=names,
            meaningful=not task.codes,
            radii=radii,
            towers=backbone.towers,
            protocol=task.protocol,
        )
        journal.started = time.perf_counter()
        with devices.repeatable(backbone.device), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)  # for the first weights of a user's own layers
            learned = config.learn(lesson)
        inner = learned.encoder.inner if isinstance(learned.encoder, Quick) else learned.encoder
        own = {key: tensor.detach().to(backbone.device) for key, tensor in learned.tensors.items()}
        return Model(backbone, config, replace(learned, encoder=inner.eval(), tensors=own), names)

    def tensors(self) -> folder.Tensors:
        files: folder.Tensors = {"tuned": self._changed(), "learned": self.learned.tensors, "classes": self.known}
        return {name: {key: t.cpu().contiguous().clone() for key, t in each.items()} for name, each in files.items()}

    def save(self, path: str | Path) -> None:
        """Write a run's folder, which `load` and every command's --run take. It holds no test."""
        if not self.results:
            raise UserError("This model is a backbone, and has learned nothing to save. Save what `fit` returns.")
        tensors, rows = self.tensors(), Rows()
        results = copy.deepcopy(self.results) | {"format": folder.FORMAT, "cross_validated": False, "doubted": []}
        results |= rows.results(self.classes, self._shot_classes())
        results["identity"] = digest(results["identity"], [*map(folder.hash_of, tensors.values())])
        with folder.claimed(Path(path), results) as finished:
            if not finished:
                folder.write(Path(path), results, tensors, rows)
