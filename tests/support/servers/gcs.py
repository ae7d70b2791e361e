"""A mock of Google Cloud Storage's JSON API: what gcsfs, TensorStore and so Orbax use of it.

It keeps the rules that graft relies on: conditional writes, and at most 32 sources to a compose. A bucket that
is made hierarchical keeps its folders when they are empty.
"""

import base64
import hashlib
import itertools
import json
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib.parse import unquote

from tests.support.servers.base import MockServer, Reply, ranged

_ROUTE = re.compile(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(/o)?/?([^/]+)?(?:/(compose|rewriteTo)(.*))?")
_FOLDER_ROUTE = re.compile(r"/storage/v1/b/([^/]+)/folders(?:/([^/]+))?")


@dataclass
class Blob:
    data: bytes
    generation: int
    updated: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="milliseconds")[:-6] + "Z")


def _error(status, message):
    return Reply(status, {"error": {"code": status, "message": message}})


class Gcs(MockServer):
    def __init__(self):
        self.buckets, self.uploads, self.numbers = {}, {}, itertools.count(1)
        self.layouts = {}  # by bucket, for those that are not in us-central2
        self.settings = {}  # by bucket: more of its record
        self.folders = {}  # by bucket, for those with a hierarchical namespace. Each name ends with a slash
        super().__init__()

    def make_folder(self, bucket, name):
        """Makes each folder on the way to a file or folder, if the bucket has folders."""
        if bucket in self.folders:
            self.folders[bucket] |= {name[: at + 1] for at, letter in enumerate(name) if letter == "/"}

    def environment(self, empty_folder):
        return {
            "STORAGE_EMULATOR_HOST": self.url,
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": None,  # the default class, which uses no gRPC at an http:// address
            # No client may find real credentials, or look for a metadata server.
            "FSSPEC_GS_TOKEN": "anon",
            "FSSPEC_GCS_TOKEN": "anon",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "anonymous",
            "GOOGLE_APPLICATION_CREDENTIALS": None,
            "CLOUDSDK_CONFIG": str(empty_folder),
            "NO_GCE_CHECK": "true",
            **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], self.address),
        }

    def answer(self, request):
        if (route := _FOLDER_ROUTE.fullmatch(request.path)) and route[1] in self.buckets:
            return self._answer_for_folders(route[1], unquote(route[2] or ""), request)
        route = _ROUTE.fullmatch(request.path)
        if not route or route[1] not in self.buckets:
            return _error(404, "The specified bucket does not exist.")
        bucket, objects, name, verb, target = route.groups()
        if not objects and name == "storageLayout":
            layout = self.layouts.get(bucket, {"location": "US-CENTRAL2", "locationType": "region"})
            namespace = {"hierarchicalNamespace": {"enabled": bucket in self.folders}}
            return Reply(200, {"kind": "storage#storageLayout", "bucket": bucket, **namespace, **layout})
        if not objects:
            return Reply(200, {"kind": "storage#bucket", "name": bucket, **self.settings.get(bucket, {})})
        if not name:
            return self._list(bucket, request.query) if request.method == "GET" else self._upload(bucket, request)
        name, blobs = unquote(name), self.buckets[bucket]
        if verb == "compose":
            sources = [source["name"] for source in json.loads(request.body)["sourceObjects"]]
            if not 1 <= len(sources) <= 32:
                return _error(400, "A compose takes 1 to 32 sources.")
            if not all(source in blobs for source in sources):
                return _error(404, "No such object.")
            return self._store(bucket, name, b"".join(blobs[source].data for source in sources), request.query)
        if name not in blobs or request.query.get("generation") not in (None, "0", str(blobs[name].generation)):
            return _error(404, "No such object.")
        if refusal := self._unmet(blobs[name], request.query):
            return refusal
        if verb == "rewriteTo":
            _, _, to_bucket, _, to_name = target.split("/")
            stored = self._store(to_bucket, unquote(to_name), blobs[name].data, {})
            return Reply(200, {"done": True, "resource": stored.body})
        if request.method == "DELETE":
            del blobs[name]
            return Reply(204)
        if request.query.get("alt") == "media":
            return ranged(request, blobs[name].data, {"x-goog-generation": blobs[name].generation})
        return Reply(200, self._describe(bucket, name))

    def _answer_for_folders(self, bucket, name, request):
        if bucket not in self.folders:
            return _error(409, "The bucket does not support hierarchical namespace.")
        folders = self.folders[bucket]
        if request.method == "GET":
            names = sorted(name for name in folders if name.startswith(request.query.get("prefix", "")))
            return Reply(200, {"kind": "storage#folders", "items": [{"name": name} for name in names]})
        if name not in folders:
            return _error(404, "The folder does not exist.")
        if any(other != name and other.startswith(name) for other in (*folders, *self.buckets[bucket])):
            return _error(409, "The folder you tried to delete is not empty.")
        folders.remove(name)
        return Reply(204)

    def _unmet(self, blob, query):
        generation = str(blob.generation if blob else 0)
        if query.get("ifGenerationMatch", generation) != generation:
            return _error(412, "A precondition did not hold.")
        return Reply(304) if query.get("ifGenerationNotMatch") == generation else None

    def _store(self, bucket, name, data, query):
        if refusal := self._unmet(self.buckets[bucket].get(name), query):
            return refusal
        self.buckets[bucket][name] = Blob(data, next(self.numbers))
        self.make_folder(bucket, name)
        digest = base64.b64encode(hashlib.md5(data).digest()).decode()
        return Reply(200, {**self._describe(bucket, name), "md5Hash": digest})

    def _describe(self, bucket, name):
        blob = self.buckets[bucket][name]
        numbers = {"size": len(blob.data), "generation": blob.generation, "etag": blob.generation, "metageneration": 1}
        times = {"updated": blob.updated, "timeCreated": blob.updated}
        return {"kind": "storage#object", "bucket": bucket, "name": name, **times} | {
            key: str(number) for key, number in numbers.items()
        }

    def _list(self, bucket, query):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        is_folder = {}
        # Google lists empty folders if it is asked to, and gcsfs asks once it has learned the bucket's kind by gRPC.
        folders = self.folders.get(bucket, set()) - {prefix} if delimiter else ()
        for name in (*self.buckets[bucket], *folders):
            if name.startswith(prefix) and query.get("startOffset", "") <= name < query.get("endOffset", "\U0010ffff"):
                head, found, _ = name[len(prefix) :].partition(delimiter or "\0")
                is_folder[prefix + head + found] = bool(found)
        names = sorted(name for name in is_folder if name > query.get("pageToken", ""))
        page = names[: int(query.get("maxResults", 1000))]
        listing = {
            "kind": "storage#objects",
            "items": [self._describe(bucket, name) for name in page if not is_folder[name]],
            "prefixes": [name for name in page if is_folder[name]],
            "nextPageToken": page[-1] if len(page) < len(names) else None,
        }
        return Reply(200, {key: value for key, value in listing.items() if value})

    def _upload(self, bucket, request):
        query = request.query
        if "upload_id" in query:
            return self._upload_chunk(bucket, request)
        if query["uploadType"] == "media":
            return self._store(bucket, query["name"], request.body, query)
        if query["uploadType"] == "multipart":
            boundary = request.headers.get_param("boundary").encode()
            parts = re.split(rb"(?:^|\n)--" + re.escape(boundary), request.body)[1:3]
            settings, data = (part.split(b"\n\n", 1)[1] for part in parts)
            return self._store(bucket, json.loads(settings)["name"], data, query)
        number = str(next(self.numbers))
        self.uploads[number] = query.get("name") or json.loads(request.body)["name"], query, bytearray()
        return Reply(headers={"Location": f"{self.url}{request.path}?uploadType=resumable&upload_id={number}"})

    def _upload_chunk(self, bucket, request):
        number = request.query["upload_id"]
        if request.method == "DELETE":
            self.uploads.pop(number, None)
            return Reply(499)
        name, query, data = self.uploads[number]
        start, total = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)", request.headers["Content-Range"]).groups()
        data[int(start or len(data)) :] = request.body
        if total != str(len(data)):
            return Reply(308, headers={"Range": f"bytes=0-{len(data) - 1}"})
        del self.uploads[number]
        return self._store(bucket, name, bytes(data), query)


class StorageControl:
    """Stands in for the gRPC client by which gcsfs learns a bucket's kind, and reaches its folders."""

    def __init__(self, server):
        from google.cloud import storage_control_v2

        self.server, self.types = server, storage_control_v2

    async def get_storage_layout(self, name, **_):
        return self.types.StorageLayout(hierarchical_namespace={"enabled": name.split("/")[3] in self.server.folders})

    async def get_folder(self, request, **_):
        from google.api_core.exceptions import NotFound

        bucket, _, name = request.name.removeprefix("projects/_/buckets/").partition("/folders/")
        if f"{name}/" not in self.server.folders[bucket]:
            raise NotFound(name)
        return self.types.Folder(name=request.name)

    async def create_folder(self, request, **_):
        with self.server.lock:
            self.server.make_folder(request.parent.split("/")[3], f"{request.folder_id.rstrip('/')}/")

    async def list_folders(self, request, **_):
        with self.server.lock:
            names = sorted(self.server.folders[request.parent.split("/")[3]])

        async def folders():
            for name in names:
                if name.startswith(request.prefix):
                    yield self.types.Folder(name=f"{request.parent}/folders/{name}")

        return folders()
