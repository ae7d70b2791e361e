"""Two Ray nodes with the Jobs API, a bucket and a Hub, until stdin closes. Usage: FOLDER [HEAD]

Run it in a network namespace. It prints the variables that a user needs. No node can see FOLDER/laptop, whose
model `chat` is also private on the Hub.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from ray._private import services, utils
from ray._private.node import Node
from ray._private.parameter import RayParams

from graft.launch.ray_node import NodeWithoutDashboard, node_folder
from tests.support.servers.gcs import Gcs
from tests.support.servers.hub import Hub


def start_only_the_jobs_api(command, kind, start=services.start_ray_process, **options):
    """Each of the dashboard's other pages is a process."""
    return start([*command, "--modules-to-load=JobHead,NodeHead"] if kind == "dashboard" else command, kind, **options)


def start_node(ip, temporary, head=None):
    settings = RayParams(
        node_ip_address=ip,
        gcs_address=head,
        num_cpus=1,
        num_gpus=2,
        resources={"TPU": 0},
        object_store_memory=80 * 2**20,
        temp_dir=temporary,
        no_monitor=True,
        include_log_monitor=False,
        include_dashboard=not head,
        dashboard_agent_listen_port=0,
    )
    return (NodeWithoutDashboard if head else Node)(settings, head=not head, shutdown_at_exit=False)


def hide(folder):
    subprocess.run(["mount", "-t", "tmpfs", "none", folder], check=True)


folder, *head = map(Path, sys.argv[1:])
os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # a real cluster is no child of `uv run pytest`
services.start_ray_process = start_only_the_jobs_api
with node_folder() as temporary:
    if head:
        hide(folder / "head-only")
        node = start_node("127.0.0.3", temporary, str(head[0]))
        print(flush=True)
    else:
        gcs, hub = Gcs(), Hub()
        gcs.buckets = {"bucket": {}}
        hub.publish("org/chat", folder / "laptop" / "chat", token=(folder / "laptop" / "token").read_text("utf-8"))
        hide(folder / "laptop")
        node = start_node("127.0.0.2", temporary)
        utils.write_ray_address(node.gcs_address, temporary)  # as `ray start` does, or a job joins any Ray it finds
        second = ["unshare", "--mount", sys.executable, __file__, folder, node.gcs_address]
        assert subprocess.Popen(second, stdout=subprocess.PIPE).stdout.readline(), "the second node did not start"
        variables = {name: value for name, value in gcs.environment(folder).items() if value}
        print(json.dumps(variables | {"HF_ENDPOINT": hub.url, "JOBS_API": f"http://{node.webui_url}"}), flush=True)
        print(temporary, flush=True)
    sys.stdin.read()
os._exit(0)
