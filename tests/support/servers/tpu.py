"""Cloud TPU's v2 REST API, as far as queued resources go. A request moves on by one state each time it is read."""

import itertools
import json
import re
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from tests.support.servers.base import MockServer, Reply

GRANTED = ("CREATING", "ACCEPTED", "WAITING_FOR_RESOURCES", "PROVISIONING", "ACTIVE")
FAILS_TO_START = ("ACCEPTED", "WAITING_FOR_RESOURCES", "PROVISIONING", "SUSPENDING", "SUSPENDING", "FAILED")
QUEUED = ("ACCEPTED", "WAITING_FOR_RESOURCES")
DELETABLE = (*QUEUED, "SUSPENDED", "FAILED")
HTTP_STATUS = {3: 400, 5: 404, 6: 409, 7: 403, 8: 429, 9: 400, 13: 500, 14: 503, 16: 401}
NO_CAPACITY = 8, "There is no more capacity in the zone."
NO_QUOTA = 8, "Quota limit 'TPUV4PerProjectPerZoneForTPUAPI' has been exceeded. Limit: 0 in zone."
QUOTA_IN_USE = 8, "Quota limit 'TPUV4PerProjectPerZoneForTPUAPI' has been exceeded. Limit: 32 in zone."
NO_ADDRESSES = 8, "You have reached IN_USE_ADDRESSES limit."
INTERNAL_ERROR = 13, "An internal error has occurred."
EXPIRED = 9, "The request was not fulfilled in time."  # Google does not document the code, so this is a final one
ANY_ZONE = "*"
TYPE = "type.googleapis.com/google.cloud.tpu.v2.QueuedResource"


@dataclass
class Fate:
    """What becomes of a request. It is refused at once, or by its operation, or it goes through `states`."""

    states: tuple = GRANTED
    error: tuple = None  # a google.rpc code and a message
    by_operation: bool = False
    expires: bool = False  # its time runs out in the queue


@dataclass
class Resource:
    path: str
    body: dict
    states: list  # the present one, and those to come; None is the end
    error: tuple = None
    initiator: str = None
    created: datetime = field(default_factory=lambda: datetime.now(UTC))
    node: dict = None
    repairs: int = 0  # for so many reads, its node is REPAIRING

    @property
    def zone(self):
        return self.path.split("/")[3]

    @property
    def spec(self):
        return self.body["tpu"]["nodeSpec"][0]

    @property
    def type(self):
        return self.spec["node"]["acceleratorType"]

    @property
    def valid(self):
        """How long it may wait in the queue."""
        seconds = self.body.get("queueingPolicy", {}).get("validUntilDuration")
        return timedelta(seconds=float(seconds.removesuffix("s"))) if seconds else timedelta.max

    def json(self):
        initiator = self.initiator or ("SERVICE" if self.states[0] == "SUSPENDING" else None)
        state = {"state": self.states[0], "stateInitiator": initiator}
        if self.states[0] == "FAILED":
            state["failedData"] = {"error": {"code": self.error[0], "message": self.error[1]}}
        return self.body | {"name": self.path, "createTime": self.created.isoformat(), "state": state}


def _error(code, message):
    return Reply(HTTP_STATUS[code], {"error": {"code": HTTP_STATUS[code], "message": message}})


class TpuApi(MockServer):
    """`fates[zone]` lists what becomes of the next requests there; after those, they are granted.

    `faults` lists codes with which the next calls fail, and `lost_replies` counts the creations to come that succeed
    and yet answer with an error. `asked` lists the zone of every creation, and `most` is the most that existed at once.
    `peak` is that number for each zone and type. If `capacity` is a Counter, it says how many more slices each zone and
    type can give, and other requests stay in the queue. `nodes` holds slices that were made without a request.
    Subclasses give slices real hosts, in `boot`, `halt` and `host_keys`.
    """

    def reset(self):
        super().reset()
        self.resources, self.operations, self.fates, self.faults, self.asked = {}, {}, {}, [], []
        self.lost_replies = self.most = 0
        self.capacity, self.peak, self.nodes = None, Counter(), []
        self.ids = itertools.count(7001)

    def boot(self, resource):
        """Each host's internal and external address."""
        return [("127.0.0.1", "127.0.0.1")]

    def halt(self, resource):
        pass

    def host_keys(self, resource):
        """Each host's public key, as `TYPE KEY`, or none if the hosts have not published them."""
        return []

    def active(self):
        return [resource for _, resource in sorted(self.resources.items()) if resource.node]

    @property
    def only(self):
        (resource,) = self.resources.values()
        return resource

    def preempt(self, resource=None):
        with self.lock:
            self._end(resource or self.only, "SERVICE", ["SUSPENDING", "SUSPENDED"])

    def remove_by_hand(self, states=("SUSPENDING", "DELETING", None), resource=None):
        with self.lock:
            self._end(resource or self.only, "USER", list(states))

    def answer(self, request):
        if self.faults:
            return _error(self.faults.pop(0), "Something went wrong.")
        url = re.fullmatch(
            r"/v2/((projects/[^/]+/locations/[^/]+)/(\w+)(?:/([^/:]+))?)(?::getGuestAttributes)?", request.path
        )
        path, parent, kind, name = url.groups()
        match request.method, kind, bool(name):
            case "POST", "queuedResources", False:
                return self._create(parent, request.query["queuedResourceId"], json.loads(request.body))
            case "GET", "queuedResources", False:
                return self._list(path, int(request.query.get("pageToken", 0)))
            case "GET", "queuedResources", True if path in self.resources:
                return self._read(self.resources[path])
            case "DELETE", "queuedResources", True if path in self.resources:
                return self._delete(self.resources[path], request.query.get("force") == "true")
            case "GET", "operations", True:
                return Reply(body=self.operations[path])
            case "GET", "nodes", False:
                nodes = [*self.nodes, *(resource.node for resource in self.active())]
                return Reply(body={"nodes": [node for node in nodes if node["name"].startswith(f"{path}/")]})
            case method, "nodes", True:
                for resource in self.active():
                    if resource.node["name"] == path:
                        return self._read_node(resource) if method == "GET" else self._guest_attributes(resource)
        return _error(5, f"Resource '{path}' was not found")

    def _create(self, parent, name, body):
        path, zone = f"{parent}/queuedResources/{name}", parent.rpartition("/")[2]
        (spec,) = body["tpu"]["nodeSpec"]
        names = [name, spec["nodeId"], *spec["node"].get("labels", {})]
        if not all(re.fullmatch(r"[a-z][a-z0-9_-]{0,62}", word) for word in names) or spec["parent"] != parent:
            return _error(3, "A name is not valid.")
        if not spec["node"].get("runtimeVersion") or spec["node"]["acceleratorType"].startswith("v5e"):
            return _error(3, "The node is not valid.")
        if "reservationName" in body and not re.fullmatch(
            r"\w+/[^/]+/locations/[^/]+/reservations/[^/]+", body["reservationName"]
        ):
            return _error(3, "The reservation is not valid.")
        if path in self.resources:
            return _error(6, f"Resource '{path}' already exists")
        self.asked.append(zone)
        fate = (self.fates.get(zone) or self.fates.get(ANY_ZONE) or [Fate()]).pop(0)
        if fate.error and fate.by_operation:
            return self._operation(parent, {"error": dict(zip(("code", "message"), fate.error, strict=True))}, False)
        if fate.error and "FAILED" not in fate.states:
            return _error(*fate.error)
        self.resources[path] = resource = Resource(path, body, list(fate.states), fate.error)
        if fate.expires:
            resource.created -= resource.valid
        self.most = max(self.most, len(self.resources))
        self.peak |= Counter((each.zone, each.type) for each in self.resources.values())
        if self.lost_replies:
            self.lost_replies -= 1
            return _error(14, "The service is unavailable.")
        return self._operation(parent, {"response": {"@type": TYPE, **resource.json()}}, True)

    def _operation(self, parent, outcome, at_once):
        name = f"{parent}/operations/operation-{next(self.ids)}"
        self.operations[name] = {"name": name, "done": True, **outcome}
        return Reply(body=self.operations[name] if at_once else {"name": name, "done": False})

    def _list(self, path, start):
        """One to a page."""
        found = [resource.json() for key, resource in sorted(self.resources.items()) if key.startswith(f"{path}/")]
        token = str(start + 1) if start + 1 < len(found) else ""
        return Reply(body={"queuedResources": found[start : start + 1], "nextPageToken": token})

    def _read(self, resource):
        if resource.states[0] is None:
            del self.resources[resource.path]
            return _error(5, f"Resource '{resource.path}' was not found")
        if resource.states[0] in QUEUED and datetime.now(UTC) - resource.created >= resource.valid:
            resource.states, resource.error = ["FAILED"], EXPIRED
        if resource.states[0] == "WAITING_FOR_RESOURCES" and self.capacity is not None:
            if not self.capacity[resource.zone, resource.type]:
                return Reply(body=resource.json())
            self.capacity[resource.zone, resource.type] -= 1
        if resource.states[0] == "ACTIVE" and not resource.node:
            hosts = [
                {"ipAddress": inner, "accessConfig": {"externalIp": outer}} for inner, outer in self.boot(resource)
            ]
            name = f"{resource.spec['parent']}/nodes/{resource.spec['nodeId']}"
            own = {"name": name, "id": str(next(self.ids)), "state": "READY", "health": "HEALTHY"}
            resource.node = resource.spec["node"] | own | {"networkEndpoints": hosts, "queuedResource": resource.path}
        reply = Reply(body=resource.json())
        resource.states = resource.states[1:] or resource.states
        return reply

    def _read_node(self, resource):
        if resource.repairs:
            resource.repairs -= 1
            return Reply(body=resource.node | {"state": "REPAIRING"})
        return Reply(body=resource.node)

    def _guest_attributes(self, resource):
        hosts = [key.split()[:2] for key in self.host_keys(resource)]
        items = [[{"namespace": "hostkeys", "key": kind, "value": key}] for kind, key in hosts]
        return Reply(body={"guestAttributes": [{"queryValue": {"items": each}} for each in items]})

    def _delete(self, resource, force):
        state = resource.states[0]
        if state not in DELETABLE and not (force and state == "ACTIVE"):
            return _error(9, f"DeleteQueuedResource is not supported when state is {state}")
        self._end(resource, "USER", ["SUSPENDING"] * (state == "ACTIVE") + ["DELETING", None])
        return self._operation(resource.spec["parent"], {}, False)

    def _end(self, resource, initiator, states):
        if resource.node:
            self.halt(resource)
        resource.states, resource.initiator, resource.node = states, initiator, None
