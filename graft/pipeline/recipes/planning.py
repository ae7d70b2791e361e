"""Plans a recipe's train stages before any stage has run."""

from graft.commands.expand import ExpandConfig
from graft.commands.plan import plan
from graft.commands.train import TrainConfig
from graft.core.config import validate
from graft.core.errors import InputError
from graft.core.storage import Json
from graft.pipeline.recipes.recipe import Recipe, Stage


def plan_training(recipe: Recipe, target: str, compiled: bool, mfu: float) -> Json:
    """The plan of the stage that needs the most memory, with the hours of all. `stages` has each one's own."""
    stages = [stage for stage in recipe.stages.values() if stage.command == "train"]
    if not stages:
        raise InputError(
            f"The recipe {recipe.name} has no train stage to plan.", "To check it, use graft run --dry-run."
        )
    plans = {}
    for stage in stages:
        ancestors, origin = recipe.ancestry(stage, stage.parent)
        config = validate(TrainConfig, stage.settings | {"model": origin}, f"stage `{stage.name}`")
        plans[stage.name] = plan(config, target, compiled, mfu, sum(map(_new_tokens, ancestors)))
    tightest = max(plans.values(), key=lambda one: one["compiled_bytes_per_chip"] or one["bytes_per_chip"])
    return tightest | {key: sum(one[key] for one in plans.values()) for key in ("tokens", "hours")} | {"stages": plans}


def _new_tokens(stage: Stage) -> int:
    if stage.command != "expand":
        return 0
    return validate(ExpandConfig, stage.settings, f"stage `{stage.name}`").most_learned
