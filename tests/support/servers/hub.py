"""A mock of the Hugging Face Hub. Like the real one, it sends large files from another host."""

import re
from urllib.parse import quote, unquote

from tests.support.servers.base import MockServer, Reply, ranged
from tests.support.servers.hub_writes import LARGE, Repository, Writes, digest

_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?/?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


def _entry(request, repository, commit, path):
    data = repository.commits[commit][path]
    entry = {"type": "file", "path": path, "size": len(data), "oid": digest(data)}
    if path.endswith(LARGE):
        entry["lfs"] = {"oid": digest(data), "size": len(data), "pointerSize": 134}
    if request.query.get("expand", "").lower() == "true":
        entry["lastCommit"] = {"id": commit, "title": repository.titles[path], "date": "2025-01-01T00:00:00.000Z"}
    return entry


class Hub(MockServer):
    """`other_host` is the same server under another name. Raising `signature` makes the links to it expire."""

    def reset(self):
        super().reset()
        self.repositories, self.signature, self.writes = {}, 0, Writes(self)

    @property
    def other_host(self):
        return f"localhost:{self.server.server_port}"

    def publish(self, name, folder, revision="main", token=None):
        """Makes a commit of the folder's files, and returns its hash."""
        paths = {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}
        files = {path: file.read_bytes() for path, file in paths.items() if not path.startswith(".graft/")}
        repository = self.repositories.setdefault(name, Repository((token,) if token else ()))
        return repository.commit(files, "Upload", revision)

    def answer(self, request):
        if reply := self.writes.answer(request):
            return reply
        if api := _API.fullmatch(request.path):
            name, revision = api[1], unquote(api[3] or "main")
        elif file := _FILE.fullmatch(request.path):
            name, revision = file[1], unquote(file[2])
        else:
            return Reply(404)
        repository = self.repositories.get(name)
        elsewhere = request.headers["Host"] == self.other_host
        if elsewhere and request.query.get("signature") != str(self.signature):
            return Reply(403)
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if not repository or (repository.tokens and token not in repository.tokens and not elsewhere):
            return Reply(401, headers={"X-Error-Code": "RepoNotFound"})
        commit = repository.refs.get(revision, revision)
        if commit not in repository.commits:
            return Reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = repository.commits[commit]
        if api and api[2] == "tree":
            return Reply(200, [_entry(request, repository, commit, path) for path in files])
        if api:
            siblings = [{"rfilename": path} for path in files]
            return Reply(200, {"id": name, "sha": commit, "private": bool(repository.tokens), "siblings": siblings})
        return self._send(request, name, commit, unquote(file[3]), elsewhere)

    def _send(self, request, name, commit, file, elsewhere):
        data = self.repositories[name].commits[commit].get(file)
        if data is None:
            return Reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if elsewhere:
            return ranged(request, data, {})
        headers = {"X-Repo-Commit": commit, "ETag": f'"{digest(data)}"'}
        if not file.endswith(LARGE):
            return ranged(request, data, headers)
        if request.headers.get("Accept") == "application/vnd.xet-fileinfo+json":
            return Reply(200, {}, {**headers, "X-Linked-Size": len(data)})
        link = f"http://{self.other_host}/{name}/resolve/{commit}/{quote(file)}?signature={self.signature}"
        return Reply(302, headers={**headers, "X-Linked-Size": len(data), "Location": link})
