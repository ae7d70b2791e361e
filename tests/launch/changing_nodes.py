"""A merge on real Ray nodes, of which one is lost and two join. Usage: FOLDER, or FOLDER NODE_NAME HEAD_ADDRESS

Run it in a network namespace. It merges FOLDER/merge.json into FOLDER/out. A task leaves a file that names its node.
"""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil

from graft.launch.ray_cluster import LOCAL_SETTINGS, RAY_SETTINGS, RunningCluster

os.environ.update(LOCAL_SETTINGS | RAY_SETTINGS | {"RAY_AUTH_MODE": "disabled"})

from graft.commands.merge import MergeConfig, merge
from graft.core.errors import InputError
from graft.launch.hosts import ray_hosts
from graft.launch.ray_node import node_folder, start_node


def boot(name):
    return psutil.Popen([sys.executable, __file__, folder, name, os.environ["RAY_ADDRESS"]], stdin=subprocess.PIPE)


def check_node():
    if os.environ["NODE"] == "unfit":
        (folder / "unfit was checked").touch()
        raise InputError("It has another copy.", "Make them the same.")


def on_node(work, task):
    """The node `doomed` ends in its first task. The others stay in theirs until both new nodes have had their turn."""
    node = os.environ["NODE"]
    (folder / f"ran on {node}").touch()
    if node == "doomed":
        (folder / "lose it").touch()
        time.sleep(600)
    while not all((folder / name).exists() for name in ("ran on new", "unfit was checked")):
        time.sleep(0.1)
    return work(task)


class WatchedHosts:
    def __init__(self, hosts):
        self.hosts, self.count, self.cores = hosts, hosts.count, hosts.cores

    def spread(self, work, tasks):
        if len(tasks) <= self.count:  # the embeddings, which are too few to leave tasks for new nodes
            return self.hosts.spread(work, tasks)
        nodes.extend(map(boot, ("unfit", "new")))
        return self.hosts.spread(partial(on_node, work), tasks)


folder, *node = Path(sys.argv[1]), *sys.argv[2:]
with node_folder() as temporary:
    settings = {"reaper": False, "resources": {"TPU": 0}}
    if node:
        os.environ["NODE"] = node[0]
        start_node(temporary, head=False, gcs_address=node[1], num_cpus=1, **settings)
        if node[0] == "doomed":
            while not (folder / "lose it").exists():
                time.sleep(0.1)
        else:
            sys.stdin.read()
    else:
        os.environ["NODE"] = "steady"
        os.environ["RAY_ADDRESS"] = start_node(temporary, head=True, num_cpus=1, **settings).gcs_address
        nodes = [boot("doomed")]
        with ray_hosts(None, RunningCluster(nodes=2)) as hosts:
            list(hosts.spread(abs, range(2)))
            hosts.check_new_hosts(check_node)
            config = MergeConfig(**json.loads((folder / "merge.json").read_bytes()))
            merge(config, folder / "out", WatchedHosts(hosts))
os._exit(0)
