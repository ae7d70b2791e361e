"""The batch script. It needs no controller: `sbatch` alone runs the job to its end, over as many runs as it takes."""

import math
import re
import shlex
import sys
from pathlib import Path

from graft.launch.clusters.backend import INTERRUPTED, Driver
from graft.launch.clusters.slurm.settings import SlurmSettings

# The script's first and last output. They tell the controller when to ask Slurm about the job.
STARTED, ENDED = "graft: the batch script has started\n", "graft: the batch script has ended\n"

_SCRIPT = """\
#!/bin/bash
{directives}
{secrets}
echo {started}
trap 'echo {ended}' EXIT
set -e
{setup}
python={python}
RAY_AUTH_TOKEN=$("$python" -c 'import secrets; print(secrets.token_hex())')
RAY_ADDRESS=$("$python" -c 'import socket as s; print(*s.create_server((s.gethostname(), 0)).getsockname(), sep=":")')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_ADDRESS
set +e

# The early SIGTERM goes to srun's tasks alone. This shell gets SIGTERM only when Slurm itself ends or requeues the job.
ending=
trap 'ending=yes' TERM
srun --export=ALL --cpu-bind=none --kill-on-bad-exit=1 --wait=0{cpus} \\
  "$python" -P -m graft.launch.clusters.slurm.task "$SLURMD_NODENAME" {arguments}
code=$?
if [[ $code == {interrupted} && -z $ending && ${{SLURM_RESTART_COUNT:-0}} -lt {requeues} ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
"""


def batch_script(settings: SlurmSettings, driver: Driver) -> str:
    exports = [f"export {shlex.quote(f'{name}={value}')}" for name, value in driver.environment.items()]
    return _SCRIPT.format(
        directives="\n".join(_directive(*option) for option in _options(settings, driver).items() if option[1]),
        secrets=f"# From sbatch's environment: {', '.join(driver.secrets)}\n" if driver.secrets else "",
        setup="\n".join([*exports, *settings.setup.splitlines()]),
        python=shlex.quote(str(Path(settings.python or sys.executable).expanduser())),
        cpus=f" --cpus-per-task={settings.cpus_per_node}" if settings.cpus_per_node else "",
        arguments=shlex.join(driver.arguments),
        started=STARTED.strip(),
        ended=ENDED.strip(),
        interrupted=INTERRUPTED,
        requeues=settings.retries.preemptions,
    )


def output_option(log: Path) -> str:
    """Returns `--output` for this path, escaped: Slurm expands `%j` and the like, unless it holds a backslash."""
    text = str(log)
    return "--output=" + (text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%"))


def _options(settings: SlurmSettings, driver: Driver) -> dict[str, object]:
    whole_nodes = settings.cpus_per_node is None
    memory = f"{math.ceil(settings.memory / 2**20)}M" if settings.memory else None
    return {
        "job-name": driver.id,
        "partition": settings.partition,
        "account": settings.account,
        "nodes": settings.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": settings.gpus_per_node,
        "cpus-per-task": settings.cpus_per_node,
        "exclusive": whole_nodes,
        "mem": memory or ("0" if whole_nodes else None),  # 0 is all of it
        "time": settings.time,
        "signal": f"TERM@{settings.save_seconds}",
        "requeue": True,
        "open-mode": "append",
        **settings.options,
    }


def _directive(name: str, value: object) -> str:
    """Returns one #SBATCH line. sbatch reads quotes and backslashes there, and expands nothing."""
    if value is True:
        return f"#SBATCH --{name}"
    text = str(value)
    if not re.fullmatch(r"[\w@:,./-]+", text):
        text = '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
    return f"#SBATCH --{name}={text}"
