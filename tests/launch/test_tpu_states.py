"""How `backend: tpu` follows the API's states and errors: the real client against the mock, with no hosts."""

import json
import os
import re
import socket
import subprocess
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from graft.core.config import validate
from graft.core.errors import InputError, JobError
from graft.core.storage import locate
from graft.launch.clusters import ClusterFile
from graft.launch.clusters.backend import Driver, Report, State, Workload
from graft.launch.clusters.tpu import allocator, backend, keys
from graft.launch.clusters.tpu.backend import TpuCluster
from graft.launch.clusters.tpu.startup import ORPHAN_SECONDS
from graft.launch.ssh.machine import Denied
from tests.launch.mock_tpu import KEYS, NAME, A, B, bring_up, cluster, hosts_answer, pass_time, plant
from tests.support.outside import ROOT
from tests.support.servers.tpu import (
    EXPIRED,
    FAILS_TO_START,
    INTERNAL_ERROR,
    NO_ADDRESSES,
    NO_CAPACITY,
    NO_QUOTA,
    QUOTA_IN_USE,
    Fate,
)

QUEUES = ("CREATING", "WAITING_FOR_RESOURCES")
FAILS = ("ACCEPTED", "PROVISIONING", "FAILED")


def for_a_job(tpu):
    tpu.assign(NAME, Workload(locate("out")))
    return tpu


@pytest.mark.parametrize("spot", [True, False])
def test_it_asks_waits_and_releases(api, tmp_path, spot):
    tpu = cluster(api, spot=spot, accelerator="v5e-16", labels={"team": "ko"})
    assert tpu.state(NAME).state is State.ABSENT and not api.asked
    details = [tpu.up(NAME).detail for _ in range(5)]
    assert [detail.split()[-1] for detail in details] == [A, "CREATING", "ACCEPTED", QUEUES[1], "PROVISIONING"]
    assert tpu.up(NAME).detail == f"Got a v5e-16 in {A}" and tpu.up(NAME).state is State.RUNNING
    node, key = api.only.spec["node"], (tmp_path / ".config/graft/tpu_key.pub").read_text(encoding="utf-8")
    assert ("spot" in api.only.body) == spot
    assert (node["acceleratorType"], node["runtimeVersion"]) == ("v5litepod-16", "v2-alpha-tpuv5-lite")
    assert node["labels"] == {"team": "ko", "graft-cluster": NAME}
    assert "transparent_hugepage" in node["metadata"].pop("startup-script")
    assert node["metadata"] == {
        "enable-oslogin": "FALSE",
        "ssh-keys": f"graft:{key.removesuffix(' graft' + os.linesep)}",
    }
    tpu.down(NAME)
    assert not api.resources and api.asked == [A]


@pytest.mark.parametrize(
    "fate",
    [
        Fate(error=NO_CAPACITY),
        Fate(error=QUOTA_IN_USE),
        Fate(error=NO_QUOTA),
        Fate(error=(3, "There is no such accelerator here.")),
        Fate(error=NO_CAPACITY, by_operation=True),
        Fate(FAILS, NO_CAPACITY),
        Fate(FAILS, INTERNAL_ERROR),
        Fate(FAILS_TO_START, INTERNAL_ERROR),
    ],
)
def test_a_zone_that_refuses_gives_way_to_the_next(api, fate):
    api.fates[A] = [fate]
    assert bring_up(cluster(api)).state is State.RUNNING
    assert (api.asked, api.only.zone, api.most) == ([A, B], B, 1)


def test_zones_without_capacity_are_asked_again_after_a_pause(api):
    api.fates = {A: [Fate(error=QUOTA_IN_USE)], B: [Fate(FAILS, NO_CAPACITY)]}
    report = bring_up(tpu := cluster(api))
    assert report.state is State.WAITING and "Limit: 32" in report.detail and "no more capacity" in report.detail
    assert api.asked == [A, B] and not api.resources
    pass_time(tpu, allocator.PAUSE_SECONDS)
    assert bring_up(tpu).state is State.RUNNING and api.asked == [A, B, A]


def test_a_request_that_fails_as_it_starts_is_no_preemption_and_its_reason_is_kept(api):
    api.fates = {A: [Fate(FAILS_TO_START, INTERNAL_ERROR)], B: [Fate(FAILS_TO_START, NO_CAPACITY)]}
    tpu = cluster(api)
    reports = [tpu.up(NAME) for _ in range(25)]
    assert {report.state for report in reports} == {State.WAITING} and "preempted" not in str(reports)
    tpu.down(NAME)
    detail = tpu.up(NAME).detail
    assert "internal error" in detail and "no more capacity" in detail and api.asked == [A, B]


@pytest.mark.parametrize(
    ("fate", "says"),
    [
        (Fate(error=QUOTA_IN_USE), "Limit: 32"),
        (Fate(FAILS, QUOTA_IN_USE), "Limit: 32"),
        (Fate(FAILS_TO_START, NO_ADDRESSES), "(?s)IN_USE_ADDRESSES.*Raise the region's quota.*internal_ips"),
    ],
)
def test_a_quota_that_is_smaller_than_the_slice_ends_the_wait(api, fate, says):
    api.fates[A] = [fate]
    with pytest.raises(InputError, match=says):
        bring_up(cluster(api, accelerator="v4-64", zones=[A]))
    assert api.asked == [A] and not api.resources


def test_addresses_that_were_enough_before_a_preemption_are_waited_for(api):
    bring_up(tpu := cluster(api, zones=[A]))
    api.fates[A] = [Fate(FAILS_TO_START, NO_ADDRESSES)]
    api.preempt()
    tpu.state(NAME), tpu.drop_lost(NAME)
    assert "IN_USE_ADDRESSES" in bring_up(tpu).detail
    pass_time(tpu, allocator.PAUSE_SECONDS)
    assert bring_up(tpu).state is State.RUNNING


def test_a_limit_on_the_rate_of_requests_is_not_taken_for_a_small_quota(api):
    api.fates[A] = [Fate(error=(8, "Quota exceeded for 'Create requests per minute'. Limit: 10."))]
    assert bring_up(cluster(api, zones=[A])).state is State.WAITING


@pytest.mark.parametrize(
    ("change", "warns"),
    [({"accelerator": "v6e-64"}, True), ({"accelerator": "v6e-64", "internal_ips": True}, False), ({}, False)],
)
def test_a_dry_run_names_the_address_quota_above_eight_hosts(api, capsys, change, warns):
    cluster(api, **change).check_places([])
    assert ("16 external addresses" in capsys.readouterr().err) == warns


def test_a_request_expires_in_the_queue_and_is_made_again_at_once(api):
    api.fates[A] = [Fate(expires=True)]
    assert bring_up(cluster(api, zones=[A])).state is State.RUNNING and api.asked == [A, A]
    assert api.only.valid == timedelta(hours=6)


def test_an_expiry_is_known_for_one_though_this_machines_clock_is_behind(api):
    api.fates[A] = [Fate(QUEUES)]
    bring_up(tpu := cluster(api, zones=[A]), steps=3)
    api.only.created -= api.only.valid - timedelta(minutes=5)
    api.only.states, api.only.error = ["FAILED"], EXPIRED
    assert bring_up(tpu).state is State.RUNNING


def test_no_request_outlasts_the_deadline(api):
    cluster(api, deadline=datetime.now(UTC) + timedelta(hours=1)).up(NAME)
    assert timedelta(minutes=50) < api.only.valid <= timedelta(minutes=55)


@pytest.mark.parametrize("name", ["mine", f"projects/trial/locations/{A}/reservations/mine"])
def test_a_reservation_is_named_in_the_request(api, name):
    tpu = TpuCluster(project="trial", zones=[A], accelerator="v4-16", reservation=name, endpoint=api.url)
    tpu.check_places([])
    tpu.up(NAME)
    assert api.only.body["reservationName"] == f"projects/trial/locations/{A}/reservations/mine"
    assert "spot" not in api.only.body


def test_it_gives_up_when_no_zone_can_ever_help(api):
    api.fates = {A: [Fate(error=NO_QUOTA)], B: [Fate(FAILS, (7, "Billing is off."))]}
    with pytest.raises(InputError, match=f"No zone will give a v4-16. {A}: Quota.*Limit: 0.*{B}: Billing is off"):
        bring_up(cluster(api))
    assert not api.resources


@pytest.mark.parametrize(("zones", "asked"), [([A, B], [A, B]), ([A], [A])])
def test_a_long_queue_is_left_only_for_another_zone(api, zones, asked):
    api.fates[A] = [Fate(QUEUES)]
    assert bring_up(cluster(api, zones=zones)).state is State.WAITING and api.asked == [A]
    api.only.created -= timedelta(hours=2)
    bring_up(cluster(api, zones=zones))
    assert (api.asked, api.only.zone, api.most) == (asked, asked[-1], 1)


def test_a_request_that_is_granted_as_it_is_withdrawn_is_kept(api):
    api.fates[A] = [Fate(QUEUES)]
    bring_up(tpu := cluster(api), steps=3)
    api.only.created -= timedelta(hours=2)
    api.only.states = ["WAITING_FOR_RESOURCES", "ACTIVE"]
    assert bring_up(tpu).state is State.RUNNING and api.asked == [A]


@pytest.mark.parametrize("node_state", [None, "PREEMPTED", "TERMINATED"])
def test_a_preempted_slice_is_deleted_before_another_is_asked_for(api, node_state):
    bring_up(tpu := cluster(api))
    if node_state:
        api.only.node["state"] = node_state
    else:
        api.preempt()
    assert tpu.state(NAME).state is State.ENDED
    tpu.drop_lost(NAME)
    assert bring_up(tpu).state is State.RUNNING and (api.asked, api.most) == ([A, A], 1)


@pytest.mark.parametrize("node_state", ["REPAIRING", "RESTARTING"])
def test_maintenance_is_waited_out_for_a_limited_time(api, node_state):
    bring_up(tpu := cluster(api))
    api.only.node["state"] = node_state
    assert tpu.state(NAME) == Report(State.WAITING, f"The v4-16 {NAME} in {A} is {node_state}")
    pass_time(tpu, tpu.limits.unreachable_seconds)
    report = tpu.state(NAME)
    assert report.state is State.ENDED and report.faulty
    tpu.drop_lost(NAME)
    assert bring_up(tpu).state is State.RUNNING and (api.asked, api.most) == ([A, A], 1)


def test_a_slice_that_deletes_itself_for_the_deadline_is_not_blamed_on_a_person(api):
    bring_up(tpu := cluster(api, deadline=datetime.now(UTC) + timedelta(hours=1)))
    pass_time(tpu, 55 * 60)
    tpu.up(NAME)
    api.remove_by_hand()
    assert tpu.state(NAME).state is State.ENDED


def test_a_slice_that_deleted_itself_while_the_controller_slept_is_replaced(api):
    bring_up(tpu := cluster(api))
    api.remove_by_hand([None])
    pass_time(tpu, ORPHAN_SECONDS)
    assert tpu.state(NAME).state is State.ENDED
    tpu.drop_lost(NAME)
    assert bring_up(tpu).state is State.RUNNING


@pytest.mark.parametrize("states", [["SUSPENDED"], ["DELETING", None], [None]])
def test_a_slice_that_a_person_deleted_is_replaced_only_by_a_new_command(api, states):
    bring_up(tpu := cluster(api))
    api.remove_by_hand(states)
    for method in (tpu.state, tpu.up):
        with pytest.raises(JobError, match="Someone has stopped or deleted"):
            method(NAME)
    tpu.down(NAME)
    assert api.asked == [A] and bring_up(cluster(api)).state is State.RUNNING


def test_release_waits_until_the_service_allows_it(api):
    api.fates[A] = [Fate(("PROVISIONING",) * 4 + ("ACTIVE",))]
    cluster(api).up(NAME)
    cluster(api).down(NAME)
    assert not api.resources


def test_it_lists_and_deletes_only_what_has_its_label(api):
    plant(api, A, "by-hand", {})
    plant(api, A, "copied", {"graft-cluster": NAME})
    plant(api, A, "graft-other", {"graft-cluster": "graft-other"})
    plant(api, B, NAME, {})
    tpu = cluster(api)
    assert tpu.names() == ["graft-other"]  # from the third page
    with pytest.raises(InputError, match="graft did not make it"):
        tpu.up(NAME)
    tpu.down(NAME)
    assert len(api.resources) == 4 and {request.method for request in api.requests} == {"GET"}


def test_a_slice_of_the_first_release_is_found_used_and_released(api):
    """Its request has no time limit, and its job's record names no members."""
    plant(api, B, NAME, {"graft-cluster": NAME})
    tpu = for_a_job(cluster(api))
    assert tpu.names() == [NAME] and tpu.state(NAME).state is State.RUNNING and tpu.fleet(NAME)
    assert bring_up(tpu).members == (f"{B}/{NAME}",)
    tpu.down(NAME)
    assert not api.asked and not api.resources


def test_a_request_that_lands_after_its_process_was_killed_is_withdrawn(api):
    bring_up(tpu := for_a_job(cluster(api)))
    plant(api, B, NAME, {"graft-cluster": NAME}, "ACCEPTED")
    assert {tpu.up(NAME).state for _ in range(3)} == {State.RUNNING} and api.only.zone == A


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.sampled_from([Fate(error=NO_CAPACITY), Fate(FAILS, NO_CAPACITY)]), max_size=1),
    st.lists(st.sampled_from(["step"] * 4 + ["kill", "lose reply", "fail", "preempt"]), max_size=25),
)
def test_no_order_of_kills_and_faults_makes_a_second_slice(api, fates, events):
    api.reset()
    api.fates[A], tpu = fates, cluster(api)
    for event in events:
        tpu = cluster(api) if event == "kill" else tpu
        api.lost_replies += event == "lose reply"
        api.faults += [14] * (event == "fail")
        if event == "preempt" and api.resources and api.only.node:
            api.preempt()
        with suppress(ConnectionError):
            if tpu.up(NAME).state is State.ENDED:
                tpu.drop_lost(NAME)
    api.lost_replies, api.faults = 0, []
    assert bring_up(tpu).state is State.RUNNING and api.most == 1
    cluster(api).down(NAME)
    assert not api.resources


@pytest.mark.parametrize(
    ("code", "error"),
    [(14, ConnectionError), (13, ConnectionError), (8, ConnectionError), (7, InputError), (16, InputError)],
)
def test_only_faults_that_may_pass_are_left_to_be_tried_again(api, code, error):
    api.faults = [code]
    with pytest.raises(error, match="no working Google credentials" if code == 16 else "Something went wrong"):
        cluster(api).up(NAME)


@pytest.mark.parametrize(("code", "fix"), [(16, "application-default login"), (7, "TPU Admin role")])
def test_a_login_or_a_right_that_lapses_is_waited_for_and_read_again(api, code, fix):
    bring_up(tpu := cluster(api))
    api.faults, client = [code], tpu._service._client
    with pytest.raises(ConnectionError, match=fix):
        tpu.state(NAME)
    assert tpu.state(NAME).state is State.RUNNING and tpu._service._client is not client


def test_a_folder_that_nothing_will_mount_is_refused_before_the_queue(api, tmp_path):
    with pytest.raises(InputError, match="not in a bucket"):
        cluster(api).check([locate(tmp_path)])
    cluster(api, setup="mount filer:/ /data").check([locate(tmp_path)])


def test_a_lost_network_may_pass(api):
    with socket.socket() as closed, pytest.raises(ConnectionError, match="cannot be reached"):
        closed.bind(("127.0.0.1", 0))
        cluster(api, endpoint=f"http://127.0.0.1:{closed.getsockname()[1]}").up(NAME)


def test_hosts_that_were_never_reached_end_the_job_and_others_are_replaced(api, monkeypatch):
    bring_up(tpu := cluster(api))
    hosts_answer(monkeypatch, Denied("127.0.0.1", "Permission denied"))
    fresh = cluster(api)
    assert bring_up(fresh, 3).state is tpu.state(NAME).state is State.WAITING  # the key takes a while to arrive
    for each in (fresh, tpu):
        pass_time(each, each.limits.unreachable_seconds)
    with pytest.raises(JobError, match="OS Login"):
        fresh.up(NAME)
    monkeypatch.setattr(backend, "answering", lambda machines: machines[:1])  # so it is not the firewall
    assert fresh.up(NAME).faulty
    assert tpu.state(NAME).faulty and tpu.up(NAME).state is State.ENDED


def test_host_keys_come_from_google_and_are_read_again_when_they_change(api, monkeypatch):
    def known():
        return [file.read_text(encoding="utf-8").split()[1:] for file in keys.own_key().parent.glob("*.known_hosts")]

    monkeypatch.setattr(api, "host_keys", lambda resource: ["ssh-ed25519 first"])
    bring_up(tpu := cluster(api))
    assert known() == [["ssh-ed25519", "first"]]
    monkeypatch.setattr(api, "host_keys", lambda resource: ["ssh-ed25519 second"])
    hosts_answer(monkeypatch, Denied("127.0.0.1", "Host key verification failed"))
    tpu.state(NAME), tpu.state(NAME)
    assert known() == [["ssh-ed25519", "second"]]
    api.only.repairs = 1  # hosts that publish no keys are trusted anew after a repair
    tpu.state(NAME)
    assert known() == []


def test_the_preflight_reports_region_key_and_project_together(api, gcs, gcs_server):
    gcs_server.layouts[gcs.drive] = {"location": "EUROPE-WEST4", "locationType": "region"}
    api.faults = [7]
    with pytest.raises(InputError, match=r"(?s)3 problems.*europe-west4.*SSH key.*refuses projects/trial"):
        cluster(api, ssh_key="~/absent").check([gcs / "run"])
    cluster(api, allow_other_regions=True).check([gcs / "run"])


def test_a_dry_run_shows_the_real_request_and_scripts_that_bash_reads(api, tmp_path):
    awkward = "a 'b' $(touch pwned)"
    tpu = cluster(api, network=awkward, setup=f"echo {awkward}")
    shown = tpu.describe(NAME, Driver("job-1", ["-m", "x"], {"JAX_NOTE": awkward}, {"HF_TOKEN": "hf_secret"}))
    assert not api.requests and not list(tmp_path.iterdir()) and "hf_secret" not in str(shown)
    for script in shown.values():
        subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    ask = shown[f"Ask for the slice in {A}"]
    words = subprocess.check_output(["bash", "-c", f"gcloud() {{ printf '%s\\n' \"$@\"; }}\n{ask}"], cwd=tmp_path)
    assert {f"--network={awkward}", "--spot", f"--zone={A}"} <= set(words.decode().splitlines())
    for_a_job(tpu).up(NAME)
    api.only.spec["node"]["metadata"]["ssh-keys"] = "graft:PUBLIC_KEY"
    assert json.loads("".join(re.findall("^# (.*)", ask, re.MULTILINE)[1:])) == api.only.body


@pytest.mark.parametrize(
    ("accelerator", "hosts"), [("v3-8", 1), ("v3-128", 16), ("v4-32", 4), ("v5e-8", 1), ("v5e-16", 4), ("v6e-256", 64)]
)
def test_the_number_of_hosts(accelerator, hosts):
    assert TpuCluster(**KEYS | {"accelerator": accelerator}).host_count() == hosts


@pytest.mark.parametrize(
    "change",
    [
        {"accelerator": "h100-8"},
        {"accelerator": "v4"},
        {"zones": ["us-central2"]},
        {"zones": []},
        {"project": "a/b"},
        {"labels": {"Team": "ko"}},
        {"os_login": True},
        {"accelerator": "0xv6e-32"},
        {"accelerator": "v4-7"},
        {"reservation": "mine"},
        {"reservation": "my reservation", "spot": False},
        {"deadline": "2027-02-01"},
        {"deadline": "2027-02-01T00:00"},
        {"deadline": 2027},
        {"notify": ""},
    ],
)
def test_bad_settings_are_refused(change):
    with pytest.raises(InputError, match=next(iter(change))):
        validate(TpuCluster, KEYS | change, "cluster.yaml")


def test_a_projects_name_and_a_string_of_zones_are_corrected_in_plain_words():
    with pytest.raises(InputError, match=r"(?s)project's ID.*zones as \["):
        validate(TpuCluster, KEYS | {"project": "My Project", "zones": f"{A}, {B}"}, "cluster.yaml")


def test_the_shipped_example_loads():
    tpu = ClusterFile.read(str(ROOT / "configs/clusters/tpu.yaml")).backend
    assert (tpu.host_count(), tpu.spot, tpu.endpoint) == (4, True, "https://tpu.googleapis.com")
