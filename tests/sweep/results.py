"""What came of running graft, and the judges that decide it."""

import traceback
from dataclasses import dataclass, field
from pathlib import Path

from graft.core.errors import InputError
from graft.core.progress import filtered
from tests.support.outside import run_oracle
from tests.support.tiny import write_json
from tests.sweep.models import SCRIPTS


@dataclass
class Result:
    """One run of graft. It is sound, refused or wrong, and until it is judged only written."""

    name: str
    operation: str
    output: Path
    facts: dict  # what the judge needs in order to compute the right result
    verdict: str = "written"
    cause: str = ""
    errors: list[InputError] = field(default_factory=list)
    alike_in_4_57: bool = False

    def run(self, command, config):
        try:
            with filtered(lambda event: False):
                command(config, self.output)
        except InputError as error:
            self.errors = getattr(error, "errors", [error])
            self.verdict, self.cause = "refused", self.errors[0].cause
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            self.fail(f"graft raised {error!r} at {Path(place.filename).name}:{place.lineno}")
        return self

    def fail(self, cause):
        self.verdict, self.cause = "wrong", cause

    def to_case(self):
        paths = {"output": str(self.output), "seen": f"{self.output}.seen"}
        return {"operation": self.operation} | paths | self.facts


def judge(results, folder):
    """Lets transformers 5 judge all that was written, in one process."""
    written = [result for result in results if result.verdict == "written"]
    write_json(folder / "cases.json", [result.to_case() for result in written])
    for result, fault in zip(written, run_oracle(SCRIPTS / "judge.py", folder / "cases.json"), strict=True):
        if fault:
            result.fail(fault)
        else:
            result.verdict = "sound"


def judge_in_4_57(results, folder):
    """Lets transformers 4.57 judge the sound results. Returns why it cannot, for each model whose input it misreads."""
    sound = [result for result in results if result.verdict == "sound"]
    write_json(folder / "cases.json", [result.to_case() for result in sound])
    faults = run_oracle(SCRIPTS / "judge_4_57.py", folder / "cases.json", transformers_4=True)
    unjudged = {}
    for result, (input_fault, output_fault) in zip(sound, faults, strict=True):
        if input_fault:
            unjudged[result.name] = input_fault
        elif output_fault:
            result.fail(f"in transformers 4.57: {output_fault}")
        else:
            result.alike_in_4_57 = True
    return unjudged
