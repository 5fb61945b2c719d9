"""The ways to adapt a backbone, by the names that --recipe takes."""

from dataclasses import fields

from refine3d import Config

from ..errors import UserError
from .cache import Cache
from .paper import Learned, Lesson, Question, Recipe
from .plus import Plus
from .point_prc import PointPRC
from .probe import Probe
from .prompt import Prompt

__all__ = ["RECIPES", "Cache", "Learned", "Lesson", "Plus", "PointPRC", "Probe", "Prompt", "Question", "Recipe"]

RECIPES: dict[str, type[Recipe]] = {kind.recipe: kind for kind in (Recipe, Plus, Probe, Cache, Prompt, PointPRC)}
# The methods that a finished run can do without.
TRAINING = {"learn", "losses", "extra_loss", "extra_module", "optimizer", "terms", "shares", "drawn"}


def named(name: str) -> type[Recipe]:
    if name not in RECIPES:
        raise UserError(f"There is no recipe {name!r}. Choose from {', '.join(RECIPES)}, or add yours to RECIPES.")
    return RECIPES[name]


def as_recipe(config: Config) -> Recipe:
    """A plain config gets the paper's ways to learn and to answer."""
    kind = type(config)
    if config.recipe != kind.recipe:
        raise UserError(f"{kind.__name__} is the recipe {kind.recipe}. For {config.recipe}, use its own class.")
    if isinstance(config, Recipe):
        return config
    both = Recipe if kind is Config else type(kind.__name__, (kind, Recipe), {})
    return both(**{field.name: getattr(config, field.name) for field in fields(config)})


def label_of(config: Recipe) -> str:
    """The recipe's name, or that of a user's class."""
    return config.recipe if type(config) is RECIPES.get(config.recipe) else type(config).__name__


def needed_to_answer(config: Recipe) -> dict[str, str | None]:
    """The recipe that opens a run of this config, and the user's class if that changes more than the training."""
    classes = type(config).__mro__
    stock = next(kind for kind in classes if kind in RECIPES.values())
    methods = {name for name in dir(stock) if callable(getattr(stock, name)) and not name.startswith("__")} - TRAINING
    own = any(vars(kind).keys() & methods for kind in classes[: classes.index(stock)])
    return {"recipe": stock.recipe, "rule": type(config).__name__ if own else None}  # type: ignore[attr-defined]


def answering(recipe: str, rule: str | None) -> type[Recipe]:
    kinds: list[type] = [named(recipe)]
    for kind in kinds:  # the list grows until it holds all that are derived from the first
        kinds += kind.__subclasses__()
    if found := [kind for kind in kinds if rule in (None, kind.__name__)]:
        return found[-1 if rule else 0]
    raise UserError(f"This run answers by the class {rule}. Open it from a program that defines or imports that class.")
