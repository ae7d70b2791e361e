"""The private parts of Ray and gcsfs that `launch` uses. Each test fails if its part changes."""

import inspect

from gcsfs import GCSFileSystem
from ray._private import services, utils
from ray._private.node import Node
from ray._private.parameter import RayParams


def parameters(function):
    return set(inspect.signature(function).parameters)


def test_ray_takes_the_node_parameters_that_graft_gives():
    assert {"head", "shutdown_at_exit", "spawn_reaper"} <= parameters(Node)
    assert parameters(RayParams) >= {
        *("object_store_memory", "temp_dir", "no_monitor", "include_dashboard", "include_log_monitor"),
        *("num_cpus", "num_gpus", "resources", "node_ip_address", "gcs_address", "gcs_server_port"),
        *("plasma_store_socket_name", "raylet_socket_name"),
    }


def test_a_ray_node_has_the_methods_that_graft_calls():
    for name in ("gcs_address", "dead_processes", "kill_all_processes", "get_gcs_client"):
        assert hasattr(Node, name), name


def test_ray_starts_the_dashboard_and_its_agent_through_what_graft_overrides():
    assert "self.start_api_server(" in inspect.getsource(Node.start_head_processes)
    assert "self._webui_url" in inspect.getsource(Node.start_api_server)
    assert "self.start_raylet(" in inspect.getsource(Node.start_ray_processes)
    assert callable(utils.get_dashboard_dependency_error)
    assert "utils.get_dashboard_dependency_error()" in inspect.getsource(services.start_raylet)


def test_gcsfs_sends_a_request_of_our_choice():
    assert {"method", "path", "json_out"} <= parameters(GCSFileSystem.call)
