"""Times a Karcher merge on one host and on several, from a mock bucket that limits each host's bandwidth. Linux only.

    uv run python benchmarks/merge_scaling.py                                 20 minutes; the inputs take 9 GB of memory
    uv run python benchmarks/merge_scaling.py --models 3 --megabytes 100      a quick look

Each run is the whole `graft merge` command, into the same bucket. Every process has a link of its own to the bucket,
with the same limit in each direction. The limit is low, so that the bandwidth decides the time and not the cores.
The start-up is shown too: the checks, and starting every host on this one machine, until the first weights are fetched.
"""

import argparse
import base64
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import psutil
import xxhash

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from tests.support.servers.gcs import Blob, Gcs  # noqa: E402

WORK = HERE / "work" / "merge"
HEADER_BYTES = 1 << 20  # a longer read is one of weights
TARGET = 0.85  # of a perfect speed-up


class Link:
    """One direction of a host's link. Its transfers take turns."""

    def __init__(self, bytes_per_second):
        self.bytes_per_second, self.free_at, self.lock = bytes_per_second, 0.0, threading.Lock()

    def carry(self, size):
        with self.lock:
            self.free_at = ends = max(self.free_at, time.monotonic()) + size / self.bytes_per_second
        time.sleep(max(0, ends - time.monotonic()))


class SlowBucket(Gcs):
    """Limits each client process, and records the byte ranges that it sends."""

    def __init__(self, bytes_per_second):
        self.links = defaultdict(lambda: Link(bytes_per_second))  # by process and direction
        self.fetched, self.checksums, self.connection = defaultdict(list), {}, threading.local()
        self.weights_asked_at = None
        super().__init__()
        serve = self.server.finish_request

        def finish_request(socket, address):  # in a thread for each connection
            ours = (each for each in psutil.net_connections("tcp4") if each.laddr == address)
            self.connection.pid = next((each.pid for each in ours), None)
            serve(socket, address)

        self.server.finish_request = finish_request

    def respond(self, request):
        self.links[self.connection.pid, "up"].carry(len(request.body))
        reply, drop = super().respond(request)
        self.requests.clear()
        if request.query.get("alt") == "media" and isinstance(reply.body, bytes):
            if request.path.endswith(".safetensors"):
                start = int(reply.headers.get("Content-Range", "bytes 0-").split()[1].partition("-")[0])
                self.fetched[request.path].append((start, start + len(reply.body)))
                if len(reply.body) > HEADER_BYTES and not self.weights_asked_at:
                    self.weights_asked_at = time.monotonic()
            self.links[self.connection.pid, "down"].carry(len(reply.body))
        return reply, drop

    def _describe(self, bucket, name):
        """Adds a checksum, as Google does. Without one graft would sample each file."""
        blob = self.buckets[bucket][name]
        if blob.generation not in self.checksums:
            self.checksums[blob.generation] = base64.b64encode(xxhash.xxh32_digest(blob.data)).decode()
        return super()._describe(bucket, name) | {"crc32c": self.checksums[blob.generation]}


def repeated_bytes(ranges, first):
    """Counts the bytes from `first` on that were fetched again."""
    repeated, reached = 0, first
    for start, stop in sorted(ranges):
        repeated += max(0, min(stop, reached) - max(start, first))
        reached = max(reached, stop)
    return repeated


def merge(bucket, config, hosts, variables):
    bucket.fetched.clear()
    bucket.weights_asked_at = None
    out, blobs = f"out-{hosts}", bucket.buckets["bucket"]
    command = [sys.executable, "-m", "graft", "merge", config, f"gs://bucket/{out}", "--hosts", str(hosts), "--json"]
    started = time.monotonic()
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    seconds = time.monotonic() - started
    if done.returncode:
        sys.exit(done.stderr)
    fetched = repeated = 0
    for path, ranges in bucket.fetched.items():
        data = blobs[path.rpartition("/")[2].replace("%2F", "/")].data
        fetched += sum(stop - start for start, stop in ranges)
        repeated += repeated_bytes(ranges, first=8 + int.from_bytes(data[:8], "little"))  # after the header
    inputs = json.loads(done.stdout)["input_bytes"]
    start_up = bucket.weights_asked_at - started
    print(f"--hosts {hosts}: {seconds:.1f} s, with {start_up:.1f} s of start-up")
    print(f"  fetched {fetched:,} bytes for {inputs:,} of weights, of which {repeated:,} were fetched twice")
    return seconds, seconds - start_up, xxhash.xxh3_64_hexdigest(blobs[f"{out}/model.safetensors"].data)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", type=int, default=32)
    parser.add_argument("--hosts", type=int, nargs="+", default=[1, 4], help="the first is compared with the last")
    parser.add_argument("--megabytes", type=float, default=11, help="each host's limit, for a second")
    options = parser.parse_args()
    names = [f"tune{number}" for number in range(1, options.models + 1)]
    subprocess.run([sys.executable, HERE / "merge_inputs.py", WORK, *names], check=True)
    bucket = SlowBucket(options.megabytes * 1e6)
    files = [file for name in names for file in (WORK / name).iterdir() if file.is_file()]
    bucket.buckets["bucket"] = {
        f"{file.parent.name}/{file.name}": Blob(file.read_bytes(), next(bucket.numbers)) for file in files
    }
    for name in bucket.buckets["bucket"]:
        bucket._describe("bucket", name)
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "karcher.yaml")
        models = [{"model": f"gs://bucket/{name}"} for name in names]
        config.write_text(json.dumps({"merge_method": "karcher", "models": models}), encoding="utf-8")
        variables = os.environ | bucket.environment(folder) | {"PYTHONDONTWRITEBYTECODE": ""}
        variables = {name: value for name, value in variables.items() if value is not None}
        runs = [merge(bucket, config, hosts, variables) for hosts in options.hosts]
    whole, merging, hashes = zip(*runs, strict=True)
    target = TARGET * options.hosts[-1] / options.hosts[0]
    print(f"{whole[0] / whole[-1]:.2f} times as fast, or {merging[0] / merging[-1]:.2f} after the start-up")
    print(f"The target is {target:.1f}. The outputs have {'the same' if len(set(hashes)) == 1 else 'DIFFERENT'} bytes.")


if __name__ == "__main__":
    main()
