"""`SliceService` on Google's queued resources. No other file knows their requests, states and errors."""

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
from google.rpc.status_pb2 import Status

from graft.core.errors import InputError
from graft.launch.clusters.tpu.slices import OWNER_LABEL, Endpoint, Phase, Slice, SliceSpec, ZoneRefusal

TIMEOUT_SECONDS = 60
LOG_IN = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."

# Any other state, a new one too, is waited out.
_REQUEST_PHASES = {
    "ACCEPTED": Phase.QUEUED,
    "WAITING_FOR_RESOURCES": Phase.QUEUED,
    "FAILED": Phase.FAILED,
    "SUSPENDING": Phase.LOST,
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


class QueuedResources:
    def __init__(self, project: str, endpoint: str) -> None:
        self.project, self.endpoint = project, endpoint
        self._answered: set[str] = set()  # zones

    def names(self, zone: str) -> list[str]:
        with self._translate_errors(zone):
            found = self._client.list_queued_resources(parent=self._parent(zone), timeout=TIMEOUT_SECONDS)
            return [_name(resource) for resource in found if _is_ours(resource)]

    def find(self, zone: str, name: str) -> Slice | None:
        with self._translate_errors(zone):
            try:
                resource = self._client.get_queued_resource(name=self._path(zone, name), timeout=TIMEOUT_SECONDS)
            except exceptions.NotFound:
                return None
            found = _read_request(zone, resource)
            if found.ours and _enum_name(resource.state.state) == "ACTIVE":
                with suppress(exceptions.NotFound):  # the request's own state will soon say why
                    node = self._client.get_node(name=f"{self._parent(zone)}/nodes/{name}", timeout=TIMEOUT_SECONDS)
                    return _with_node(found, node)
            return found

    def create(self, zone: str, spec: SliceSpec) -> None:
        asked = _create_request(self._parent(zone), spec)
        with self._translate_errors(zone), suppress(exceptions.Conflict):
            try:
                operation = self._client.create_queued_resource(asked, timeout=TIMEOUT_SECONDS)
            except (exceptions.BadRequest, exceptions.Forbidden, exceptions.NotFound) as error:
                raise ZoneRefusal(_message(error), permanent=True) from None
            except exceptions.TooManyRequests as error:  # no quota left, or no capacity
                raise ZoneRefusal(_message(error), _has_no_quota(error.message)) from None
            if (failure := operation.exception(TIMEOUT_SECONDS)) and not isinstance(failure, exceptions.Conflict):
                raise _refusal(operation.operation.error)

    def delete(self, zone: str, name: str, even_if_started: bool) -> None:
        declined = (exceptions.NotFound, exceptions.BadRequest, exceptions.Conflict)
        with self._translate_errors(zone), suppress(*declined):
            asked = {"name": self._path(zone, name), "force": even_if_started}
            self._client.delete_queued_resource(asked, timeout=TIMEOUT_SECONDS)

    def describe(self, zone: str, spec: SliceSpec) -> dict[str, str]:
        return _describe(self.endpoint, self.project, zone, spec)

    @cached_property
    def _client(self) -> TpuClient:
        credentials = AnonymousCredentials() if self.endpoint.startswith("http:") else None  # none go unencrypted
        return TpuClient(credentials=credentials, transport="rest", client_options={"api_endpoint": self.endpoint})

    def _parent(self, zone: str) -> str:
        return f"projects/{self.project}/locations/{zone}"

    def _path(self, zone: str, name: str) -> str:
        return f"{self._parent(zone)}/queuedResources/{name}"

    @contextmanager
    def _translate_errors(self, zone: str) -> Iterator[None]:
        try:
            yield
            self._answered.add(zone)
        except (exceptions.BadRequest, exceptions.Forbidden, exceptions.NotFound) as error:
            fix = "Check `project` and `zones`, that the Cloud TPU API is on, and that you have the TPU Admin role."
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
    state, specs = resource.state, resource.tpu.node_spec
    state_name = _enum_name(state.state)
    phase, detail, refusal = _REQUEST_PHASES.get(state_name, Phase.STARTING), f"is {state_name}", None
    if phase is Phase.LOST and _enum_name(state.state_initiator) == "USER":
        phase = Phase.REMOVED
    elif phase is Phase.LOST:
        detail = "was preempted"
    elif phase is Phase.FAILED:
        refusal = _refusal(state.failed_data.error)
        detail = f"FAILED: {refusal.reason}"
    age = time.time() - resource.create_time.timestamp() if resource.create_time else 0
    return Slice(zone, phase, detail, _is_ours(resource), specs[0].node.accelerator_type if specs else "", age, refusal)


def _with_node(found: Slice, node: Node) -> Slice:
    state_name = _enum_name(node.state)
    if state_name == "READY" and not node.network_endpoints:
        return found
    return replace(
        found,
        phase=_NODE_PHASES.get(state_name, Phase.STARTING),
        detail="was preempted" if state_name == "PREEMPTED" else f"is {state_name}",
        identity=str(node.id),
        hosts=tuple(Endpoint(host.ip_address, host.access_config.external_ip) for host in node.network_endpoints),
        healthy=_enum_name(node.health) not in ("TIMEOUT", "UNHEALTHY_MAINTENANCE"),
    )


def _is_ours(resource: QueuedResource) -> bool:
    """Whether graft made it. A queued resource has no labels of its own, only those of its node."""
    return [spec.node.labels.get(OWNER_LABEL) for spec in resource.tpu.node_spec] == [_name(resource)]


def _name(resource: QueuedResource) -> str:
    return resource.name.rpartition("/")[2]


def _enum_name(value: object) -> str:
    """Returns the name of an enum value. One that is newer than the client arrives as a bare number."""
    return getattr(value, "name", str(value))


def _refusal(error: Status) -> ZoneRefusal:
    return ZoneRefusal(error.message, error.code in _PERMANENT_CODES or _has_no_quota(error.message))


def _has_no_quota(message: str) -> bool:
    return bool(re.search(r"Limit: 0\b", message))


def _message(error: exceptions.GoogleAPICallError) -> str:
    return re.sub(r"^[A-Z]+ http\S+: ", "", error.message)


def _create_request(parent: str, spec: SliceSpec) -> CreateQueuedResourceRequest:
    node = Node(
        accelerator_type=spec.accelerator,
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
        spot=QueuedResource.Spot() if spec.spot else None,
    )
    return CreateQueuedResourceRequest(parent=parent, queued_resource_id=spec.name, queued_resource=resource)


def _describe(endpoint: str, project: str, zone: str, spec: SliceSpec) -> dict[str, str]:
    """Shell scripts, each with the request that graft itself sends as a comment."""
    parent = f"projects/{project}/locations/{zone}"
    url = f"{endpoint}/v2/{parent}/queuedResources"
    resource = _create_request(parent, spec).queued_resource
    body = QueuedResource.to_json(resource, always_print_fields_with_no_presence=False, sort_keys=True)

    def step(sent: str, command: str, *flags: str) -> str:
        words = [spec.name, f"--project={project}", f"--zone={zone}", *flags]
        comment = "".join(f"# {line}\n" for line in sent.splitlines())
        return f"{comment}gcloud compute tpus {command} {shlex.join(words)}\n"

    return {
        f"Ask for the slice in {zone}": step(
            f"POST {url}?queuedResourceId={spec.name}\n{body}", "queued-resources create", *_flags(spec)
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
        "accelerator-type": spec.accelerator,
        "runtime-version": spec.runtime_version,
        "labels": ",".join(f"{key}={value}" for key, value in spec.labels.items()),
        "metadata": ",".join(f"{key}={value}" for key, value in spec.metadata.items()),
        "network": spec.network,
        "subnetwork": spec.subnetwork,
        "service-account": spec.service_account,
    }
    flags = [f"--{name}={value}" for name, value in values.items() if value]
    if spec.spot:
        flags.append("--spot")
    if not spec.external_ips:
        flags.append("--internal-ips")
    return flags
