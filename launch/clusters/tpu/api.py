"""`SliceService` on Google's queued resources. No other file knows their requests, states and errors."""

import math
import re
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property

import requests
from google.api_core import exceptions
from google.auth import exceptions as auth_errors
from google.auth.credentials import AnonymousCredentials
from google.cloud.tpu_v2 import CreateQueuedResourceRequest, Node, QueuedResource, TpuClient

from graft.core.errors import InputError
from graft.launch.clusters.tpu.grant import GENERATIONS, Pool, SliceType, generation_name
from graft.launch.clusters.tpu.slices import (
    OWNER_LABEL,
    Endpoint,
    Listed,
    Phase,
    Refusal,
    Slice,
    SliceSpec,
    is_slice_of,
)

TIMEOUT_SECONDS = 60
LOG_IN = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."

# Any other state, a new one too, is waited out.
_REQUEST_PHASES = {
    **dict.fromkeys(["CREATING", "ACCEPTED", "WAITING_FOR_RESOURCES"], Phase.QUEUED),
    "ACTIVE": Phase.REPAIRING,  # until its node says otherwise
    "FAILED": Phase.FAILED,
    "SUSPENDING": Phase.ENDING,
    "SUSPENDED": Phase.LOST,
    "DELETING": Phase.REMOVED,
}
_NODE_PHASES = {
    "READY": Phase.READY,
    **dict.fromkeys(["PREEMPTED", "TERMINATED", "HIDDEN", "UNKNOWN"], Phase.LOST),
    "STOPPED": Phase.REMOVED,
}
# INVALID_ARGUMENT, NOT_FOUND, PERMISSION_DENIED, FAILED_PRECONDITION, OUT_OF_RANGE and UNAUTHENTICATED
_PERMANENT_CODES = (3, 5, 7, 9, 11, 16)
_EXPIRED_SHARE = 0.9  # of a request's time, by this machine's clock, which may be behind Google's
_HOST_KEY_TYPES = re.compile(r"ssh-(ed25519|rsa)|ecdsa-sha2-nistp\d+")
_SCRIPT_KEY = "startup-script"


class QueuedResources:
    def __init__(self, project: str, endpoint: str) -> None:
        self.project, self.endpoint = project, endpoint
        self._answered: set[str] = set()  # zones

    def requests(self, zone: str) -> list[Listed]:
        with self._translate_errors(zone):
            found = self._client.list_queued_resources(parent=self._parent(zone), timeout=TIMEOUT_SECONDS)
            return [Listed(_name(resource), _cluster(resource), _pools(zone, resource)) for resource in found]

    def unqueued(self, zone: str) -> list[Listed]:
        with self._translate_errors(zone), suppress(exceptions.NotFound):
            nodes = self._client.list_nodes(parent=self._parent(zone), timeout=TIMEOUT_SECONDS)
            pools = {_name(node): _pool(zone, node) for node in nodes if not node.queued_resource}
            return [Listed(name, None, (pool,)) for name, pool in pools.items() if pool]
        return []

    def find(self, zone: str, name: str, cluster: str) -> Slice | None:
        with self._translate_errors(zone):
            try:
                resource = self._client.get_queued_resource(name=self._path(zone, name), timeout=TIMEOUT_SECONDS)
            except exceptions.NotFound:
                return None
            if _cluster(resource) != cluster:
                return None
            found = _read_request(zone, resource)
            if _enum_name(resource.state.state) == "ACTIVE":
                with suppress(exceptions.NotFound):  # the request's own state will soon say why
                    return _with_node(found, self._client.get_node(name=self._node(found), timeout=TIMEOUT_SECONDS))
            return found

    def host_keys(self, found: Slice) -> list[list[str]]:
        unpublished = (exceptions.NotFound, exceptions.BadRequest, exceptions.Forbidden)  # a policy may forbid them
        with self._translate_errors(found.pool.zone), suppress(*unpublished):
            answer = self._client.get_guest_attributes({"name": self._node(found)}, timeout=TIMEOUT_SECONDS)
            return [
                [
                    f"{item.key} {item.value}"
                    for item in host.query_value.items
                    if _HOST_KEY_TYPES.fullmatch(item.key) and re.fullmatch(r"[\w+/=]+", item.value)
                ]
                for host in answer.guest_attributes
            ]
        return []

    def create(self, spec: SliceSpec) -> None:
        asked = _create_request(self._parent(spec.pool.zone), spec)
        with self._translate_errors(spec.pool.zone), suppress(exceptions.Conflict):
            try:
                operation = self._client.create_queued_resource(asked, timeout=TIMEOUT_SECONDS)
            except (exceptions.BadRequest, exceptions.Forbidden, exceptions.NotFound) as error:
                raise _refusal(_message(error), spec.pool, is_invalid=True) from None
            except exceptions.TooManyRequests as error:  # no quota left, or no capacity
                raise _refusal(_message(error), spec.pool, is_invalid=False) from None
            if (failure := operation.exception(TIMEOUT_SECONDS)) and not isinstance(failure, exceptions.Conflict):
                status = operation.operation.error
                raise _refusal(status.message, spec.pool, status.code in _PERMANENT_CODES)

    def delete(self, found: Slice, even_if_started: bool) -> None:
        declined = (exceptions.NotFound, exceptions.BadRequest, exceptions.Conflict)
        with self._translate_errors(found.pool.zone), suppress(*declined):
            asked = {"name": self._path(found.pool.zone, found.name), "force": even_if_started}
            self._client.delete_queued_resource(asked, timeout=TIMEOUT_SECONDS)

    def describe(self, spec: SliceSpec) -> dict[str, str]:
        return _describe(self.endpoint, self.project, spec)

    @cached_property
    def _client(self) -> TpuClient:
        credentials = AnonymousCredentials() if self.endpoint.startswith("http:") else None  # none go unencrypted
        return TpuClient(credentials=credentials, transport="rest", client_options={"api_endpoint": self.endpoint})

    def _parent(self, zone: str) -> str:
        return f"projects/{self.project}/locations/{zone}"

    def _path(self, zone: str, name: str) -> str:
        return f"{self._parent(zone)}/queuedResources/{name}"

    def _node(self, found: Slice) -> str:
        return f"{self._parent(found.pool.zone)}/nodes/{found.name}"

    @contextmanager
    def _translate_errors(self, zone: str) -> Iterator[None]:
        try:
            yield
            self._answered.add(zone)
        except (exceptions.BadRequest, exceptions.Forbidden, exceptions.NotFound) as error:
            fix = "Check `project` and the zones, that the Cloud TPU API is on, and that you have the TPU Admin role."
            raise self._access_error(
                zone, f"The TPU API refuses {self._parent(zone)}: {_message(error)}", fix
            ) from None
        except exceptions.GoogleAPICallError as error:
            if error.code == 401:
                raise self._access_error(
                    zone, f"The TPU API refuses the credentials: {_message(error)}", LOG_IN
                ) from None
            raise ConnectionError(f"The TPU API answers {error.code}: {_message(error)}") from None
        except (auth_errors.TransportError, requests.RequestException, exceptions.RetryError, TimeoutError) as error:
            raise ConnectionError(f"The TPU API cannot be reached ({type(error).__name__})") from None
        except auth_errors.GoogleAuthError as error:
            if error.retryable or isinstance(error.__cause__, auth_errors.TransportError):
                raise ConnectionError("Google's sign-in service cannot be reached") from None
            raise self._access_error(zone, f"There are no working Google credentials: {error}", LOG_IN) from None

    def _access_error(self, zone: str, cause: str, fix: str) -> Exception:
        """Makes an expired login or permission transient. Ending the job would leave a slice that it cannot release."""
        vars(self).pop("_client", None)  # the next one reads the credentials again
        return ConnectionError(f"{cause.rstrip('.')}. {fix}") if zone in self._answered else InputError(cause, fix)


def _read_request(zone: str, resource: QueuedResource) -> Slice:
    state, pool = resource.state, _pools(zone, resource)[0]
    state_name = _enum_name(state.state)
    phase, detail, refusal = _REQUEST_PHASES.get(state_name, Phase.STARTING), f"is {state_name}", None
    age = time.time() - resource.create_time.timestamp() if resource.create_time else 0
    valid = resource.queueing_policy.valid_until_duration
    if phase in (Phase.ENDING, Phase.LOST) and _enum_name(state.state_initiator) == "USER":
        phase = Phase.REMOVED
    elif phase is Phase.LOST:
        detail = "was preempted"
    elif phase is Phase.FAILED and valid and age >= _EXPIRED_SHARE * valid.total_seconds():
        detail = "has expired in the queue"
    elif phase is Phase.FAILED:
        status = state.failed_data.error
        refusal = _refusal(status.message, pool, status.code in _PERMANENT_CODES)
        detail = f"FAILED: {refusal.reason.rstrip('.')}"
    return Slice(_name(resource), pool, phase, detail, age, refusal)


def _with_node(found: Slice, node: Node) -> Slice:
    state_name = _enum_name(node.state)
    if state_name == "READY" and not node.network_endpoints:
        return found
    return replace(
        found,
        phase=_NODE_PHASES.get(state_name, Phase.REPAIRING),
        detail="was preempted" if state_name == "PREEMPTED" else f"is {state_name}",
        identity=str(node.id),
        hosts=tuple(Endpoint(host.ip_address, host.access_config.external_ip) for host in node.network_endpoints),
    )


def _cluster(resource: QueuedResource) -> str | None:
    """Returns the cluster that graft made it for. A queued resource has no labels of its own, only its node's."""
    specs = resource.tpu.node_spec
    cluster = specs[0].node.labels.get(OWNER_LABEL) if len(specs) == 1 and _pool("", specs[0].node) else None
    return cluster if cluster and is_slice_of(cluster, _name(resource)) else None


def _pools(zone: str, resource: QueuedResource) -> tuple[Pool, ...]:
    """Returns the pool of each slice that a request is for. Other programs ask for several in one."""
    pools = []
    for spec in resource.tpu.node_spec:
        if pool := _pool(zone, spec.node, spot="spot" in resource):
            pools += [pool] * (spec.multislice_params.node_count or 1)
    return tuple(pools)


def _pool(zone: str, node: Node, spot: bool = False) -> Pool | None:
    """Returns None for a generation that graft does not know, and that is therefore in no grant."""
    slice_type, config = SliceType.parse(node.accelerator_type), node.accelerator_config
    generation = generation_name(_enum_name(config.type_).replace("_", ""))
    if not slice_type and generation in GENERATIONS:
        slice_type = SliceType(generation, math.prod(map(int, re.findall(r"\d+", config.topology))))
    spot = spot or node.scheduling_config.spot or node.scheduling_config.preemptible
    return Pool(zone, slice_type, spot) if slice_type else None


def _name(resource: QueuedResource | Node) -> str:
    return resource.name.rpartition("/")[2]


def _enum_name(value: object) -> str:
    """Returns the name of an enum value. One that is newer than the client arrives as a bare number."""
    return getattr(value, "name", str(value))


def _refusal(message: str, pool: Pool, is_invalid: bool) -> Refusal:
    """Reads an error. A quota that is smaller than one slice is permanent, and one that is only in use is not."""
    if "IN_USE_ADDRESSES" in message:
        return Refusal(message, permanent=True, of_addresses=True)
    limit = re.search(r"Limit: (\d+)", message)
    is_rate = re.search("per ?(minute|second)|requests", message, re.IGNORECASE)
    return Refusal(message, is_invalid or bool(limit and int(limit[1]) < (1 if is_rate else pool.type.size)))


def _message(error: exceptions.GoogleAPICallError) -> str:
    return re.sub(r"^[A-Z]+ http\S+: ", "", error.message)


def _create_request(parent: str, spec: SliceSpec) -> CreateQueuedResourceRequest:
    node = Node(
        accelerator_type=spec.pool.type.api_name,
        runtime_version=spec.runtime_version,
        labels=spec.labels,
        metadata=spec.metadata,
        network_config={
            "network": spec.network,
            "subnetwork": spec.subnetwork,
            "enable_external_ips": spec.external_ips,
        },
        service_account={"email": spec.service_account} if spec.service_account else None,
    )
    resource = QueuedResource(
        tpu={"node_spec": [{"parent": parent, "node_id": spec.name, "node": node}]},
        spot=QueuedResource.Spot() if spec.pool.spot else None,
        queueing_policy={"valid_until_duration": {"seconds": spec.valid_seconds}},
        reservation_name=_reservation_path(parent, spec.reservation),
    )
    return CreateQueuedResourceRequest(parent=parent, queued_resource_id=spec.name, queued_resource=resource)


def _reservation_path(parent: str, reservation: str | None) -> str | None:
    return f"{parent}/reservations/{reservation}" if reservation and "/" not in reservation else reservation


def _describe(endpoint: str, project: str, spec: SliceSpec) -> dict[str, str]:
    """Shell scripts, each with the request that graft itself sends as a comment."""
    zone = spec.pool.zone
    parent = f"projects/{project}/locations/{zone}"
    url = f"{endpoint}/v2/{parent}/queuedResources"
    resource = _create_request(parent, spec).queued_resource
    body = QueuedResource.to_json(resource, always_print_fields_with_no_presence=False, sort_keys=True)

    def step(sent: str, command: str, *flags: str, before: str = "") -> str:
        words = [spec.name, f"--project={project}", f"--zone={zone}", *flags]
        comment = "".join(f"# {line}\n" for line in sent.splitlines())
        return f"{comment}{before}gcloud compute tpus {command} {shlex.join(words)}\n"

    script = f"printf %s {shlex.quote(spec.metadata[_SCRIPT_KEY])} |\n"
    return {
        f"Ask for the slice in {zone}": step(
            f"POST {url}?queuedResourceId={spec.name}\n{body}", "queued-resources create", *_flags(spec), before=script
        ),
        f"Wait until it is ACTIVE in {zone}, and find its hosts": step(
            f"GET {url}/{spec.name}", "queued-resources describe"
        )
        + step(f"GET {endpoint}/v2/{parent}/nodes/{spec.name}", "tpu-vm describe"),
        f"Release it in {zone}, at the end or after a preemption": step(
            f"DELETE {url}/{spec.name}?force=true", "queued-resources delete", "--force", "--quiet"
        ),
    }


def _flags(spec: SliceSpec) -> list[str]:
    values = {
        "node-id": spec.name,
        "accelerator-type": spec.pool.type.api_name,
        "runtime-version": spec.runtime_version,
        "labels": ",".join(f"{key}={value}" for key, value in spec.labels.items()),
        "metadata": ",".join(f"{key}={value}" for key, value in spec.metadata.items() if key != _SCRIPT_KEY),
        "metadata-from-file": f"{_SCRIPT_KEY}=/dev/stdin",
        "valid-until-duration": f"{spec.valid_seconds}s",
        "network": spec.network,
        "subnetwork": spec.subnetwork,
        "service-account": spec.service_account,
    }
    flags = [f"--{name}={value}" for name, value in values.items() if value]
    if spec.pool.spot:
        flags.append("--spot")
    if spec.reservation:
        flags.append("--reserved")  # gcloud takes any reservation of the project
    if not spec.external_ips:
        flags.append("--internal-ips")
    return flags
