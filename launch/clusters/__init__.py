"""Back ends. Each one only produces a Ray cluster, and knows nothing of the work that will run on it."""

import re
from dataclasses import dataclass
from pkgutil import resolve_name

from graft.commands.init import refuse_other_kinds
from graft.core.config import validate
from graft.core.errors import InputError
from graft.core.storage import Json, locate
from graft.core.yaml_files import read_yaml
from graft.launch.clusters.backend import Backend
from graft.launch.environment import HIDDEN_SETUP, hide_secrets

HIDDEN_NOTIFY = f"{HIDDEN_SETUP}NOTIFY"
BACKENDS = {  # by name, so that only the one in use is imported
    "tpu": "tpu.backend:TpuCluster",
    "ssh": "ssh.backend:SshCluster",
    "ray": "ray_jobs:RayJobs",
    "slurm": "slurm:SlurmCluster",
    "kubernetes": "kubernetes:KubernetesCluster",
}


@dataclass(frozen=True)
class ClusterFile:
    settings: Json
    backend: Backend
    persistent_name: str  # of the cluster that `graft cluster up` makes from it

    @classmethod
    def read(cls, file: str) -> "ClusterFile":
        """Reads and validates a cluster file. Nothing is started or contacted."""
        settings, stem = read_yaml(file), re.sub(r"[^a-z0-9]+", "-", locate(file).stem.lower())
        refuse_other_kinds(file, settings, "cluster")
        return cls(settings, backend_from(settings, file), f"graft-{stem.strip('-')[:24].rstrip('-') or 'cluster'}")

    def without_secrets(self) -> tuple[Json, dict[str, str]]:
        """Returns the settings as they may be stored, and the variables that hold what is secret in them."""
        setup, variables = hide_secrets(self.settings.get("setup"), HIDDEN_SETUP)
        stored = self.settings | {"setup": setup} if variables else self.settings
        if self.backend.notify:  # a webhook's address is a secret, and does not look like one
            return stored | {"notify": f"<{HIDDEN_NOTIFY}>"}, variables | {HIDDEN_NOTIFY: self.backend.notify}
        return stored, variables


def backend_from(settings: Json, source: str) -> Backend:
    """Validates a cluster file's settings. `source` names them in errors."""
    kind = settings.get("backend")
    if kind not in list(BACKENDS):
        cause = "`backend` is missing" if kind is None else f"graft has no `{kind}` back end"
        raise InputError(f"{source}: {cause}.", f"Write `backend:` and one of: {', '.join(BACKENDS)}.")
    keys = {key: value for key, value in settings.items() if key != "backend"}
    return validate(resolve_name(f"{__name__}.{BACKENDS[kind]}"), keys, source)
