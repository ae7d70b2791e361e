"""Checks that a cluster's hosts see the same local inputs as the machine that launched the job.

Each machine may have its own copy at the same path, and a job that read two versions would blend them.
"""

import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from upath import UPath

from graft.core.corpus_files import fingerprint_corpus
from graft.core.errors import InputError, Problems
from graft.core.fingerprint import Fingerprint
from graft.core.hosts import Hosts
from graft.core.output import PRIVATE
from graft.core.records import RecordFormat
from graft.core.storage import Json
from graft.launch.control.inputs import InputKind, Inputs
from graft.launch.control.job import Job

RECORD = RecordFormat("record of a launch's local inputs")
FIX = "Make the copies the same, or set `carry_inputs: true` in the cluster file so that all hosts read one copy."


def record_local_inputs(job: Job) -> None:
    """Stores the fingerprints of the job's local inputs, as the launching machine sees them."""
    earlier = RECORD.read(_file(job.path)).get("inputs", {})
    RECORD.write(_file(job.path), {"inputs": _fingerprints(Inputs(job).local_names, earlier), "compared": False})


def check_local_inputs(job: Job, hosts: Hosts, has_controller: bool) -> Callable[[], None]:
    """Refuses each machine, by name, that has another copy of an input. Returns the check for later hosts."""
    names, launched = Inputs(job).local_names, RECORD.read(_file(job.path))
    own, here = _fingerprints(names, launched.get("inputs", {})), socket.gethostname()
    with Problems() as problems:
        # Only once for each launch: from then on the job's own record says what its inputs must be.
        if has_controller and launched and not launched["compared"]:
            for name in _differing(own, launched["inputs"]):
                problems.add(f"The head node ({here}) has another copy of {name} than the launching machine.", FIX)
        for host, (host_name, seen) in sorted(hosts.spread(partial(_on_host, names, own), range(hosts.count))):
            for name in _differing(own, seen):
                problems.add(f"Host {host} ({host_name}) has another copy of {name} than the head node ({here}).", FIX)
    RECORD.write(_file(job.path), {"inputs": own, "compared": True})
    return partial(_check_this_host, names, own)


def _check_this_host(names: dict[str, InputKind], expected: Json) -> None:
    if differing := _differing(expected, _fingerprints(names, expected)):
        raise InputError(f"{socket.gethostname()} has another copy of {differing[0]} than the head node.", FIX)


def _on_host(names: dict[str, InputKind], known: Json, host: int) -> tuple[str, Json]:
    return socket.gethostname(), _fingerprints(names, known)


def _fingerprints(names: dict[str, InputKind], known: Json) -> Json:
    """Fingerprints each input that can be read. A text file that has the dates in `known` is not read again."""
    found = {}
    for name, kind in names.items():
        with suppress(InputError):
            if kind == "model":
                found[name] = _fingerprint_model(name).to_json()
            else:
                found[name] = fingerprint_corpus(name, known.get(name)).to_json()
    return found


def _fingerprint_model(name: str) -> Fingerprint:
    from graft.models.adapted import ADAPTER_CONFIG
    from graft.models.fingerprint import fingerprint_model, fingerprint_reference
    from graft.models.lookup import open_adapters

    try:
        return fingerprint_reference(name)
    except InputError:
        return fingerprint_model(open_adapters(name)[0], [ADAPTER_CONFIG])


def _differing(expected: Json, seen: Json) -> list[str]:
    return [name for name in expected if _content(expected[name]) != _content(seen.get(name))]


def _content(stored: Json | None) -> str | None:
    fingerprint = Fingerprint.from_json(stored)
    return fingerprint.content if fingerprint else None


def _file(out: UPath) -> UPath:
    return out / PRIVATE / "local_inputs.json"
