"""`backend: ssh` and its plumbing, against real sshd on two hosts."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from graft.core.config import validate
from graft.core.errors import InputError
from graft.core.storage import locate
from graft.launch.clusters import ClusterFile
from graft.launch.clusters.backend import Driver, Progress, State, Workload
from graft.launch.clusters.ssh.backend import SshCluster
from graft.launch.clusters.ssh.fleet import Fleet
from graft.launch.ssh.facts import check_versions, host_info
from graft.launch.ssh.machine import Machine, Script, ScriptFailed, remote_path
from tests.launch.lab import open_lab
from tests.launch.processes import command_lines, named, until
from tests.support.outside import ROOT, missing

AWKWARD = "a b 'c' \"d\" $(touch pwned) `touch pwned`;*\n한=\\"
TOKEN = "hf_never_to_be_shown"
ROUTE_PROBES = (
    "8.8.8.8",
    "2001:4860:4860::8888",
)  # Ray points a UDP socket there to learn its address, and sends nothing

# Reports from both nodes, and then stays.
LOOK = """
import json, os, socket, sys, time, ray
ray.init()
name = ray.remote(num_cpus=0)(lambda: socket.gethostname())
nodes = {node["NodeManagerAddress"]: None for node in ray.nodes()}
nodes = {ip: ray.get(name.options(resources={f"node:{ip}": 1}).remote()) for ip in nodes}
seen = [nodes, sys.argv[2], os.environ["JAX_NOTE"], json.load(open(os.environ["GRAFT_SECRETS_FILE"]))]
with open(sys.argv[1], "w") as file:
    json.dump(seen, file)
time.sleep(3600)
"""

# Calls to Ray's head: with all that a host has, and then without its token, its certificate, or encryption.
CALLS = """
import json, sys, grpc
address, token, authority, host = json.load(sys.stdin)
def call(channel, token):
    method = channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetClusterId")
    print(method.future(b"", metadata=[("authorization", f"Bearer {token}")] if token else []).code().name)
def encrypted(*own):
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(authority.encode(), *map(str.encode, own)))
call(encrypted(host, host), token)
call(encrypted(host, host), "")
call(encrypted(), token)
call(grpc.insecure_channel(address), token)
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with open_lab(tmp_path_factory.mktemp("lab")) as lab:
        for _ in range(2):
            (lab.add_host().home / ".bashrc").write_text("printf 'Welcome!'", encoding="utf-8")
        yield lab


def raylet_on(host):
    return named("raylet", host.processes())[0]


def two_hosts(lab, **more):
    return SshCluster(**{"hosts": [host.ip for host in lab.hosts[:2]], "python": sys.executable, **more})


def test_ray_comes_up_runs_a_driver_survives_a_reboot_and_leaves_nothing(lab, tmp_path):
    first, second = lab.hosts[:2]
    strace = f"{shutil.which('strace') or missing('strace')} --seccomp-bpf -fqqA -e trace=connect -o ~/calls"
    for python in (host.home / "it's $(my) python" for host in (first, second)):
        python.write_text(f'#!/bin/sh\nexec {strace} {sys.executable} "$@"\n', encoding="utf-8")
        python.chmod(0o755)
    cluster = two_hosts(lab, python=f"~/{python.name}", setup="echo done >>~/setups")
    seen = tmp_path / "seen"
    driver = Driver("job-1", ["-c", LOOK, str(seen), AWKWARD], {"JAX_NOTE": AWKWARD}, {"HF_TOKEN": TOKEN})
    assert cluster.state("graft-a").state is State.ABSENT
    assert cluster.up("graft-a").state is State.RUNNING
    assert cluster.driver_state("graft-a", driver).state is State.ABSENT
    cluster.submit("graft-a", driver)
    until(lambda: (seen.exists() and seen.read_bytes()) or cluster.driver_state("graft-a", driver).detail)
    assert cluster.driver_state("graft-a", driver).detail == ""
    nodes = {first.ip: first.name, second.ip: second.name}
    assert json.loads(seen.read_bytes()) == [nodes, AWKWARD, AWKWARD, {"HF_TOKEN": TOKEN}]
    assert not list(lab.folder.rglob("pwned"))

    private = Machine(first.ip).run(
        Script(
            "look",
            "cd /tmp/graft-0/*; stat -c %a . token host.pem drivers/*/secrets.json; cat token; echo; cat address",
        )
    )
    *modes, ray_token, address = private.split()
    assert modes == ["700", "600", "600", "600"] and len(ray_token) == 64
    files = ("authority.pem", "host.pem")
    given = [address, ray_token, *(Machine(second.ip).run(Script("look", f"cat /tmp/graft-0/*/{x}")) for x in files)]
    answers = subprocess.check_output([sys.executable, "-c", CALLS], input=json.dumps(given), text=True)
    assert answers.split() == ["OK", "UNAUTHENTICATED", "UNAVAILABLE", "UNAVAILABLE"]
    commands = command_lines(lab.processes())
    assert "raylet" in commands and TOKEN not in commands and ray_token not in commands
    assert TOKEN not in str(cluster.describe("graft-a", driver))

    # The SIGTERM of a preempted host does not end Ray, which the job needs in order to save.
    raylet = raylet_on(second)
    daemons = [raylet, raylet.parent()]
    for process in daemons:
        process.terminate()

    # Another process, with other settings, adopts a cluster that is at work. Another cluster waits for its hosts.
    assert two_hosts(lab).up("graft-a").state is State.RUNNING and two_hosts(lab).names() == ["graft-a"]
    assert cluster.driver_state("graft-a", driver).state is State.RUNNING
    assert "taken by the cluster graft-a" in cluster.up("graft-b").detail
    assert set(daemons) <= set(second.processes())

    second.power_off()
    assert cluster.up("graft-a").state is State.WAITING
    second.boot()
    cluster.cancel("graft-a", driver)
    assert until(lambda: cluster.up("graft-a").state is State.RUNNING)
    assert (first.home / "setups").read_text(encoding="utf-8").startswith("done\n" * 2)

    cluster.submit("graft-a", short := Driver("job-2", ["-c", "exit('last words')"]))
    assert until(lambda: cluster.driver_state("graft-a", short).detail) == "last words"

    Machine(second.ip).run(Script("start the user's own process", "setsid sleep 3600 <&- >&- 2>&- &"))
    raylet_on(second).suspend()
    cluster.down("graft-a")
    until(lambda: len(lab.processes()) == 1, seconds=60)  # a process that was killed takes a moment to go
    assert named("sleep", lab.processes())
    assert Machine(first.ip).run(Script("look", "ls /tmp/graft-0")) == ""
    second.reboot()

    calls = "".join((host.home / "calls").read_text(encoding="utf-8") for host in (first, second))
    reached = {ip.removeprefix("::ffff:") for ip in re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls)}
    assert reached - {"127.0.0.1", "::1", *ROUTE_PROBES} == {first.ip, second.ip}


@settings(max_examples=10)
@given(st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"])), st.binary())
@example(AWKWARD, b"}\necho run\n")
@example("~/" + AWKWARD, b"")
def test_any_path_and_any_input_arrive_as_they_are(lab, path, data):
    host = lab.hosts[0]
    done = Machine(host.ip).attempt(Script("echo", f"printf %s {remote_path(path)}; cat", data))
    assert done.stdout == (f"{host.home}{path[1:]}" if path.startswith("~/") else path).encode() + data


def test_every_host_that_cannot_be_used_is_named_at_once(lab):
    stranger = lab.add_host({"root": lab.public_key})
    hosts = [lab.hosts[0].ip, f"nobody@{lab.hosts[0].ip}", f"{lab.hosts[1].ip}:23", stranger.ip]
    with pytest.raises(InputError, match="3 problems") as refused:
        SshCluster(hosts=hosts).check([])
    assert all(word in str(refused.value) for word in ("Permission denied", "refused", "accept-new"))
    SshCluster(hosts=stranger.ip, ssh_options={"StrictHostKeyChecking": "accept-new"}).check([])
    with pytest.raises(InputError, match="ssh refuses its settings"):
        SshCluster(hosts=stranger.ip, ssh_options={"ProxyJum": "other"}).check([])
    stranger.power_off()


def test_a_failed_step_is_tried_again_and_then_shows_its_host_and_output(lab):
    with pytest.raises(ScriptFailed, match=f"{lab.hosts[0].ip} could not run `setup`: no disk"):
        two_hosts(lab, setup="echo >>~/tries; echo no disk; false; echo goes on").up("graft-a")
    assert (lab.hosts[0].home / "tries").read_bytes() == b"\n" * 3
    assert not lab.processes()


def test_each_host_needs_a_private_address_of_its_own(lab):
    host = lab.add_host()
    # The host keeps its address, but on an interface that, by its name, no other machine is on.
    rename = "ip link set eth0 down; ip link set eth0 name docker0; ip link set docker0 up"
    Machine(host.ip).run(Script("rename its interface", rename))
    with pytest.raises(InputError, match=f"{host.ip} has no private address"):
        two_hosts(lab, hosts=[lab.hosts[0].ip, host.ip]).up("graft-a")
    with pytest.raises(InputError, match="2 of the hosts have the address"):
        two_hosts(lab, hosts=[lab.hosts[0].ip, {"ssh": host.ip, "address": lab.hosts[0].ip}]).up("graft-a")
    host.power_off()


def test_a_merge_goes_on_without_a_lost_host_and_takes_it_in_again(lab, monkeypatch):
    monkeypatch.setattr(Fleet, "_start", lambda fleet: None)
    (spare := lab.add_host()).power_off()
    cluster = two_hosts(
        lab, hosts=[spare.ip, lab.hosts[0].ip], limits={"node_seconds": 1e-12}, ssh_options={"ConnectTimeout": 2}
    )
    for is_merge in (False, True):
        cluster.assign("graft-a", Workload(locate("out"), is_merge=is_merge))
        assert cluster.up("graft-a").state is State.WAITING
        assert cluster.up("graft-a").members == ((lab.hosts[0].ip,) if is_merge else ())
    assert cluster.improve("graft-a", Progress(3600, 60)) is None
    spare.boot()
    assert cluster.improve("graft-a", Progress(100, 60)) is None
    assert "on 2 hosts" in cluster.improve("graft-a", Progress(3600, 60))
    spare.power_off()


def test_the_shipped_example_loads():
    assert ClusterFile.read(str(ROOT / "configs/clusters/ssh.yaml")).backend.host_count() == 2


def test_doctor_reaches_each_host(lab):
    hosts = [lab.hosts[0].ip, lab.hosts[1].ip, f"{lab.hosts[1].ip}:23"]
    *answers, refusal = (
        two_hosts(lab, hosts=hosts).ask_hosts("graft-a", ["-c", "print(__import__('os').uname()[1])"]).values()
    )
    assert answers == ["h0", "h1"] and isinstance(refusal, InputError)
    assert two_hosts(lab, python=None).ask_hosts("graft-a", ["-V"]) == dict.fromkeys(hosts[:2], "")


def test_hosts_must_agree_on_versions_and_code():
    own = host_info()
    with pytest.raises(InputError, match=r"(?s)b has Python 3\.9\.0, and a has.*c has graft 0\.0\.1"):
        check_versions({"a": own, "b": own | {"Python": "3.9.0"}, "c": own | {"graft": "0.0.1"}})
    with pytest.raises(InputError, match=r"^b has other code of graft"):
        check_versions({"a": own, "b": own | {"code": "edited"}})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hosts": []}, "at least 1"),
        ({"hosts": ["a", "a"]}, "each host once"),
        ({"hosts": ["-oProxyCommand=x"]}, r"\[user@\]host"),
        ({"hosts": ["a b"]}, r"\[user@\]host"),
        ({"hosts": ["$(x)@a"]}, r"\[user@\]host"),
        ({"hosts": [{"ssh": "a", "address": "near"}]}, "IPv4"),
        ({"hosts": ["a"], "user": "$(x)"}, "`user`"),
        ({"hosts": ["a"], "ssh_options": {"-J": "b"}}, "names of ssh_config"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        validate(SshCluster, settings, "cluster.yaml")
