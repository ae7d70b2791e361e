from typing import Annotated, Any

import typer

from graft.cli.common import JsonOption, SetOption, print_json
from graft.cli.train import read_train_config
from graft.core.sizes import format_size


def register(app: typer.Typer) -> None:
    @app.command()
    def plan(
        config: Annotated[str, typer.Argument(metavar="CONFIG", help="A train config, or a recipe.")],
        on: Annotated[str, typer.Option(metavar="TARGET", help="Such as v5e-16, v4-32, 2xv5e-256 or h100-8.")],
        compiled: Annotated[bool, typer.Option("--compile", help="Also ask the TPU compiler.")] = False,
        mfu: Annotated[float, typer.Option(min=0.01, max=1, help="The share of peak speed to assume.")] = 0.45,
        overrides: SetOption = None,
        as_json: JsonOption = False,
    ) -> None:
        """Say whether training fits a slice, and how long it takes. Needs no accelerator."""
        from graft.commands.plan import plan
        from graft.core.storage import is_file, locate
        from graft.core.yaml_files import read_yaml
        from graft.pipeline.recipes.planning import plan_training
        from graft.pipeline.recipes.recipe import load_recipe

        if is_file(locate(config)) and not isinstance(read_yaml(config).get("stages"), dict):
            result = plan(read_train_config(config, overrides or []), on, compiled, mfu)
        else:
            result = plan_training(load_recipe(config, overrides or []), on, compiled, mfu)
        if as_json:
            print_json(result)
        else:
            for name, one in result.get("stages", {config: result}).items():
                _print_plan(name, one)
        raise typer.Exit(0 if result["fits"] else 1)


def _print_plan(name: str, plan: dict[str, Any]) -> None:
    compiled = plan["compiled_bytes_per_chip"]
    need, have = format_size(plan["bytes_per_chip"]), format_size(plan["available_bytes_per_chip"])
    lines = {
        "mesh": " x ".join(f"{axis} {size}" for axis, size in plan["mesh"].items()),
        "step": "{precision}, {attention} attention, remat {remat}, gradient_accumulation {gradient_accumulation}",
        "memory": f"about {need} of {have} a chip"
        + (f"; the compiler says {format_size(compiled)}" if compiled else ""),
        "output": f"up to {format_size(plan['output_bytes'])}; a checkpoint is {format_size(plan['checkpoint_bytes'])}",
        "time": "{hours:,.1f} hours for {tokens:,} tokens, at an assumed {mfu:.0%} MFU",
    }
    verdict = "fits" if plan["fits"] else "does not fit"
    print(f"{name}: {plan['parameters'] / 1e9:.2f}B parameters; it {verdict} {plan['target']}.")
    for label, line in lines.items():
        print(f"  {label:8}{line.format_map(plan)}")
    for advice in plan["advice"]:
        print(f"  {'try':8}{advice}")
