"""How a job takes what is free of a grant: against the mock API, and for a month on a simulated clock."""

import statistics
from collections import Counter
from datetime import timedelta

import pytest

from graft.core.config import validate
from graft.core.errors import InputError
from graft.core.storage import locate
from graft.launch.clusters import ClusterFile
from graft.launch.clusters.backend import Driver, Progress, State, Workload
from graft.launch.clusters.tpu.backend import TpuCluster
from graft.launch.clusters.tpu.choice import IDLE_SECONDS
from graft.launch.clusters.tpu.grant import SliceType
from graft.launch.clusters.tpu.startup import CLAIMED
from tests.launch.grant_simulation import compare
from tests.launch.mock_tpu import NAME, A, bring_up, cluster, pass_time, plant
from tests.support.exhaustive import EXHAUSTIVE
from tests.support.outside import ROOT
from tests.support.servers.tpu import NO_ADDRESSES, NO_CAPACITY, Fate

V6E, V5E, FAR = "europe-west4-a", "europe-west4-b", "us-east1-d"
LINES = [
    {"zone": V6E, "type": "v6e", "chips": 64, "spot": True},
    {"zone": V5E, "type": "v5e", "chips": 64, "spot": True},
]
HOURS = {"v6e-64": 27, "2xv6e-32": 28, "v6e-32": 54, "v5e-64": 126}
LONG, SHORT = Progress(10 * 3600, 600), Progress(1500, 600)


@pytest.fixture(autouse=True)
def whole_slices(api, monkeypatch):
    """Each slice has as many hosts as its type says, with its name for their address."""

    def boot(resource):
        return [(resource.spec["nodeId"], "127.0.0.1")] * SliceType.parse(resource.type).hosts

    monkeypatch.setattr(api, "boot", boot)


def job(api, out="out", hours=HOURS, changes=None, **more):
    tpu = cluster(api, **changes or {"grant": LINES})
    tpu.assign(NAME, Workload(locate(out), hours, **more))
    return tpu


def asked(api):
    return sorted(resource.type for resource in api.resources.values())


def wait_in_queue(api, minutes):
    for resource in api.resources.values():
        resource.created -= timedelta(minutes=minutes)


def improve(tpu, progress=LONG):
    return [tpu.improve(NAME, progress) for _ in range(8)][-1]


def restart(tpu, hours=HOURS):
    tpu.assign(NAME, Workload(locate("out"), hours))
    return bring_up(tpu)


def test_the_fastest_shape_is_taken_and_the_other_lines_are_given_back(api):
    report = bring_up(tpu := job(api))
    assert (report.members, report.hosts) == ((f"{V6E}/{NAME}",), 16)
    assert improve(tpu) is None and asked(api) == ["v6e-64"]
    assert tpu.names() == [NAME]
    tpu.down(NAME)
    assert not api.resources


def test_a_job_starts_on_what_is_free_then_grows_shrinks_and_changes_line(api):
    api.capacity = Counter({(V5E, "v5litepod-64"): 1})
    tpu = job(api)
    assert bring_up(tpu).members == (f"{V5E}/{NAME}",)
    assert asked(api) == ["v5litepod-64", "v6e-64"]

    api.capacity[V6E, "v6e-32"] = 1
    wait_in_queue(api, 4)
    improve(tpu)
    assert improve(tpu) == f"A restart on v6e-32 in {V6E} pays, in place of v5e-64 in {V5E}."
    assert restart(tpu).hosts == 8 and improve(tpu) is None and asked(api) == ["v6e-32"] * 2

    api.capacity[V6E, "v6e-32"] = 1
    assert "on 2xv6e-32" in improve(tpu)
    assert restart(tpu).hosts == 16

    api.preempt(api.active()[0])
    assert tpu.state(NAME).state is State.ENDED
    tpu.drop_lost(NAME)
    assert restart(tpu).members == (f"{V6E}/{NAME}-s1",)
    assert api.peak == {(V6E, "v6e-64"): 1, (V6E, "v6e-32"): 2, (V5E, "v5litepod-64"): 1}


def two_slices(api, hours=HOURS, free=1):
    api.capacity = Counter({(A, "v6e-32"): free})
    return job(api, hours=hours, changes={"accelerator": "2xv6e-32", "zones": [A]})


def test_a_job_does_not_grow_when_the_restart_would_not_pay(api):
    tpu = two_slices(api)
    assert bring_up(tpu).hosts == 8
    api.capacity[A, "v6e-32"] = 1
    assert improve(tpu, Progress(None, 600)) is None and len(api.active()) == 2  # it is compiling, or scoring
    assert improve(tpu, SHORT) is None and asked(api) == ["v6e-32"]


def test_slices_that_start_together_are_used_together(api):
    api.fates[A] = [Fate(), Fate(("WAITING_FOR_RESOURCES", *["PROVISIONING"] * 9, "ACTIVE"))]
    assert bring_up(two_slices(api, free=2)).hosts == 16


def test_a_slice_that_is_of_no_use_alone_is_not_kept_for_long(api):
    tpu = two_slices(api, {"2xv6e-32": 28})
    assert bring_up(tpu, 8).state is State.WAITING and api.active()
    pass_time(tpu, IDLE_SECONDS + 1)
    assert bring_up(tpu, 8).state is State.WAITING and not api.resources


def test_only_the_slice_of_a_faulty_host_is_replaced(api):
    bring_up(tpu := two_slices(api, free=2))
    tpu.drop_faulty(NAME, [f"{NAME}-s1"])
    assert [resource.spec["nodeId"] for resource in api.active()] == [NAME]
    api.capacity[A, "v6e-32"] = 1
    restart(tpu), improve(tpu)
    assert len(api.active()) == 2 and api.most == 2


def test_a_new_controller_knows_which_slices_the_driver_has(api):
    members = bring_up(first := two_slices(api)).members
    api.capacity[A, "v6e-32"] = 1
    improve(first)
    second = job(api, changes={"accelerator": "2xv6e-32", "zones": [A]}, members=members)
    assert second.state(NAME).members == second.up(NAME).members == members and improve(second)


def test_a_second_slice_that_finds_no_addresses_does_not_end_the_job(api, capsys):
    api.fates[A] = [Fate(), Fate(error=NO_ADDRESSES)]
    assert bring_up(two_slices(api)).hosts == 8 and "internal_ips" in capsys.readouterr().err


def test_a_refusal_leads_to_smaller_slices_at_once(api):
    api.fates[V6E] = [Fate(error=NO_CAPACITY)]
    assert len(bring_up(job(api, changes={"grant": LINES[:1]})).members) == 2


def test_the_requests_and_slices_of_others_count_against_a_line(api):
    plant(api, V6E, "preempted", {}, "SUSPENDED", "v6e-16")
    plant(api, V6E, "two", {}, "WAITING_FOR_RESOURCES", "v6e-8", multisliceParams={"nodeCount": 2})
    config = {"acceleratorConfig": {"type": "V6E", "topology": "4x4"}, "schedulingConfig": {"spot": True}}
    api.nodes.append({"name": f"projects/trial/locations/{V6E}/nodes/by-hand", **config})
    tpu = job(api, hours=None, changes={"grant": LINES[:1]})
    assert bring_up(tpu).hosts == 4
    tpu.down(NAME)
    plant(api, V6E, "graft-other", {"graft-cluster": "graft-other"}, "ACCEPTED", "v6e-16")
    assert "Other requests of the project" in bring_up(tpu, 3).detail and len(api.resources) == 3


@pytest.mark.parametrize(
    ("work", "types"),
    [
        ({}, ["v6e-32"]),
        ({"is_merge": True}, ["v5litepod-64"]),
        ({"is_merge": True, "hosts": 1}, ["v6e-8"]),
    ],
)
def test_work_without_a_plan_is_ranked_by_flops_or_by_hosts(api, work, types):
    bring_up(tpu := job(api, hours=None, changes={"grant": [LINES[0] | {"chips": 32}, LINES[1]]}, **work))
    improve(tpu)
    assert asked(api) == types


def test_only_lines_in_the_outputs_region_are_used(api, gcs, gcs_server):
    gcs_server.layouts[gcs.drive] = {"location": "EUROPE-WEST4", "locationType": "region"}
    far = LINES[0] | {"zone": FAR}
    tpu = job(api, gcs / "run", changes={"grant": [far, LINES[1]]})
    tpu.check([gcs / "run"])
    assert {shape.zone for shape in tpu.usable_shapes(gcs / "run")} == {V5E} and len(tpu.shapes()) == 64
    assert bring_up(tpu).state is State.RUNNING and api.asked == [V5E]
    with pytest.raises(InputError, match="Use a bucket in us-east1"):
        cluster(api, grant=[far]).check_places([gcs / "run"])


def test_a_persistent_cluster_keeps_one_line_and_all_its_slices(api):
    assert bring_up(cluster(api, grant=LINES)).state is State.RUNNING and asked(api) == ["v6e-64"]
    assert f"touch {CLAIMED}" in api.only.spec["node"]["metadata"]["startup-script"]
    with pytest.raises(InputError, match="does not fit this job"):
        job(api, hours={"v5e-64": 1}, persistent=True).up(NAME)
    cluster(api, grant=LINES).down(NAME)

    changes = {"accelerator": "2xv6e-32", "zones": [A]}
    bring_up(cluster(api, **changes))
    tpu = job(api, hours={"v6e-32": 1}, changes=changes, persistent=True)
    assert bring_up(tpu).hosts == 8
    assert improve(tpu) is None and len(api.active()) == 2


def test_a_line_of_v4_counts_chips_and_its_slices_are_named_by_cores(api):
    tpu = cluster(api, grant=[{"zone": A, "type": "v4", "chips": 16, "spot": False}], reservation="mine")
    targets = ["v4-32", "2xv4-16", "v4-16", "4xv4-8", "3xv4-8", "2xv4-8", "v4-8"]
    assert [shape.target for shape in tpu.shapes()] == targets
    shown = tpu.describe(NAME, Driver("job-1", ["-m", "x"]))
    assert "--reserved" in shown[f"Ask for the slice in {A} (on-demand v4-32, {NAME})"]


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        ({}, "or a `grant`"),
        ({"grant": []}, "grant"),
        ({"grant": LINES, "accelerator": "v4-8", "spot": True}, "Remove `accelerator`, `spot`"),
        ({"grant": [LINES[0], LINES[0]]}, "Write them as one"),
        ({"grant": [LINES[0] | {"type": "v6e-64"}]}, "no size"),
        ({"grant": [LINES[0] | {"zone": "europe-west4"}]}, "one zone"),
        ({"grant": [LINES[0] | {"type": "v4", "chips": 2}]}, "smallest v4 slice"),
        ({"grant": [{"zone": A, "type": "v4", "chips": 32}]}, "spot` is missing"),
        ({"grant": LINES, "reservation": "mine"}, "on-demand"),
        ({"grant": LINES, "runtime_version": "mine"}, "one image"),
    ],
)
def test_bad_grants_are_refused(keys, says):
    with pytest.raises(InputError, match=says):
        validate(TpuCluster, {"project": "trial"} | keys, "cluster.yaml")


def test_the_shipped_grant_loads():
    assert len(ClusterFile.read(str(ROOT / "configs/clusters/tpu-grant.yaml")).backend.lines()) == 6


def test_a_month_of_a_random_grant_stays_inside_it_and_beats_every_fixed_shape_on_average():
    """The simulated cloud asserts the first, and that no slice is left. `benchmarks/grant.py` takes more seeds."""
    assert statistics.mean(compare(seed)[0] for seed in range(30 if EXHAUSTIVE else 3)) > 1
