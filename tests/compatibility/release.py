"""Runs the released graft, and keeps the states that its jobs pass through."""

import io
import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.outside import ROOT, missing

COMMIT = "fbac5c15f039c4af3516b75af293a5d4ecf8a143"


@dataclass(frozen=True)
class Snapshot:
    """A copy of a running job's folder, just before it writes a file. It is what a power cut would leave there."""

    folder: Path
    before: str  # the file, relative to the folder
    count: int = 1  # which write of that file
    pause: bool = False  # the job then waits for SIGTERM

    @property
    def copy(self):
        return self.folder.with_name(f"{self.folder.name}-{self.before.replace('/', '-').replace('.', '')}")

    def restore(self):
        return restore(self.copy, self.folder)

    def as_json(self):
        paths = {"folder": self.folder, "before": self.folder / self.before, "copy": self.copy}
        return {name: str(path) for name, path in paths.items()} | {"count": self.count, "pause": self.pause}


def keep_finished(folder):
    """Returns a copy of a finished job's folder, which `restore` can put back."""
    return shutil.copytree(folder, folder.with_name(f"{folder.name}-finished"))


def restore(copy, folder):
    """Puts a state back in the job's own folder, since records may hold its path."""
    shutil.rmtree(folder)
    return shutil.copytree(copy, folder)


class Release:
    """The released commit, unpacked into `root` and run by this interpreter."""

    def __init__(self, root):
        self.root = root
        self._import_log = root / "imports.jsonl"
        with tarfile.open(fileobj=io.BytesIO(_git_archive())) as archive:
            archive.extractall(root, filter="data")
        for script in (Path(__file__).parent / "in_release").glob("*.py"):
            shutil.copy(script, root)

    def run(self, folder, commands, snapshots=(), codes=(0,)):
        """Runs `commands`, given by name, in `folder` with `--json`. Returns what each prints, by the same name."""
        lines = [[*shlex.split(command), "--json"] for command in commands.values()]
        done = self.script("run_commands.py", json.dumps(lines), folder=folder, snapshots=snapshots)
        results = dict(zip(commands, json.loads(done.stdout.splitlines()[-1]), strict=True))
        for name, result in results.items():
            assert result["code"] in codes, f"{commands[name]}\n{done.stderr[-4000:]}"
        return {name: json.loads(result["output"] or "null") for name, result in results.items()}

    def script(self, name, *arguments, folder=None, snapshots=()):
        environment = os.environ | {
            "PYTHONPATH": str(self.root),
            "RELEASE_IMPORT_LOG": str(self._import_log),
            "RELEASE_SNAPSHOTS": json.dumps([snapshot.as_json() for snapshot in snapshots]),
        }
        command = [sys.executable, self.root / name, *arguments]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        self.assert_ran(name)
        return done

    def assert_ran(self, *programs):
        """Checks that these programs imported the release, and that no process imported the installed graft."""
        imports = [json.loads(line) for line in self._import_log.read_text(encoding="utf-8").splitlines()]
        assert {line["origin"] for line in imports} == {str(self.root / "graft" / "__init__.py")}
        for program in programs:
            assert any(program in line["command"] for line in imports), program

    def manual(self, page):
        return (self.root / "docs" / page).read_text(encoding="utf-8")


def _git_archive():
    if shutil.which("git"):
        done = subprocess.run(["git", "-C", ROOT, "archive", COMMIT], capture_output=True)
        if done.returncode == 0:
            return done.stdout
    missing(f"a git clone that has commit {COMMIT[:7]}")
