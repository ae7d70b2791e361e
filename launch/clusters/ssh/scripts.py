"""The scripts that start, inspect and end a cluster's processes on one host.

A cluster has a private folder on each host, and a driver has one inside it. A process holds a lock on its folder, so
the lock says whether it lives. It has the folder's path in a variable that all its descendants inherit, which is how
they, and no other Ray's, are found and ended.
"""

import json
import shlex
from dataclasses import replace

from graft.launch.clusters.backend import SECRETS_FILE, Driver
from graft.launch.ray_cluster import RAY_SETTINGS
from graft.launch.ssh.machine import Script
from graft.launch.ssh.tls import AUTHORITY_FILE, HOST_FILE

LOOPBACK = "127.0.0.1"

_SETTINGS = RAY_SETTINGS | {
    "RAY_AUTH_MODE": "token",
    "RAY_enable_metrics_collection": "0",
    "SPT_NOENV": "1",  # else a worker's title overwrites the variables by which it is found
}

_TLS = (
    f'RAY_USE_TLS=1 RAY_TLS_CA_CERT="$folder/{AUTHORITY_FILE}" '
    f'RAY_TLS_SERVER_CERT="$folder/{HOST_FILE}" RAY_TLS_SERVER_KEY="$folder/{HOST_FILE}"'
)

# /tmp, because hosts may share a home folder, and a reboot should forget all this. Cleaners skip a locked folder.
_ROOT = """\
root=/tmp/graft-$UID
mkdir -p -m 700 "$root"
if [ ! -O "$root" ] || [ -L "$root" ]; then echo "$root belongs to another user." >&2; exit 1; fi
alive() { [ -d "$1" ] && ! flock -sn "$1" true; }
"""

_END = """\
end() {
  for _ in {1..300}; do
    pids=$(grep -lszxF "$1=$2" /proc/[0-9]*/environ | cut -d/ -f3) || true
    if [ -z "$pids" ]; then rm -rf "$2"; return; fi
    kill -9 $pids 2>/dev/null || true
    sleep 0.1
  done
  echo "These processes do not end:" $pids >&2; exit 1
}
"""

_LIST = """\
for folder in "$root"/*; do
  if alive "$folder" && [ -s "$folder/address" ]; then
    work=idle
    for driver in "$folder"/drivers/*; do if alive "$driver"; then work=busy; fi; done
    echo "${folder##*/} $work $(cat "$folder/stamp")"
  fi
done
"""

_START_NODE = """\
mkdir -m 700 "$folder"
exec 9<"$folder" && flock 9
(umask 077; cat >"$folder/token")
echo {stamp} >"$folder/stamp"
{mark}(
  {variables}
  exec setsid {python} -P -m graft.launch.ssh.node "$folder" {addresses}
) </dev/null >"$folder/log" 2>&1 &
exec 9<&-
until [ -s "$folder/address" ]; do
  if ! alive "$folder"; then tail -n 8 "$folder/log" >&2; exit 1; fi
  sleep 0.2
done
cat "$folder/address"
"""

_START_DRIVER = """\
if [ ! -s "$folder/address" ]; then exit 0; fi
mkdir -p "$driver"
exec 9<"$driver" && flock -w 5 9 || exit 0
(umask 077; cat >"$driver/secrets.json")
(
  {variables}
  export GRAFT_DRIVER="$driver" {secrets_file}="$driver/secrets.json" RAY_ADDRESS="$(cat "$folder/address")"
  exec setsid {python} -P {arguments}
) </dev/null >"$driver/log" 2>&1 &
"""

_DRIVER_STATE = """\
if [ ! -d "$driver" ]; then echo absent
elif ! alive "$driver"; then echo ended; tail -n 15 "$driver/log" || true
elif ! alive "$folder"; then echo ended; echo "Ray has ended on the head."
else echo running; fi
"""


def list_nodes() -> Script:
    """Prints `NAME idle|busy STAMP` for each cluster that has a live node here."""
    return Script("list its Ray nodes", _ROOT + _LIST)


def wanted(script: Script) -> Script:
    """Returns the script, which first notes that the host is wanted for as long as it may run. See `tpu.startup`."""
    mark = f'touch -d "+{int(script.seconds or 0)} seconds" "$root/.wanted"\n'
    return replace(script, text=_ROOT + mark + script.text)


def start_node(name: str, python: str, stamp: str, token: str, ip: str, head: str | None = None) -> Script:
    """Starts a Ray node, and prints the head's address."""
    addresses = shlex.join([ip, head] if head else [ip])
    mark = 'touch "$folder/joined"\n' if head else ""
    variables = _variables({}, ip)
    text = _START_NODE.format(stamp=stamp, mark=mark, variables=variables, python=python, addresses=addresses)
    return Script("start Ray", _cluster(name) + text, token.encode(), seconds=600)


def end_node(name: str) -> Script:
    return Script("end its Ray node", _cluster(name) + _END + 'end GRAFT_CLUSTER "$folder"')


def start_driver(name: str, python: str, driver: Driver, alone: bool) -> Script:
    """Starts the driver, unless the node has gone in the meantime."""
    variables, arguments = _variables(driver.environment, LOOPBACK if alone else ""), shlex.join(driver.arguments)
    text = _START_DRIVER.format(variables=variables, secrets_file=SECRETS_FILE, python=python, arguments=arguments)
    return Script("start the job", _driver(name, driver) + text, json.dumps(driver.secrets).encode())


def driver_state(name: str, driver: Driver) -> Script:
    """Prints a `State`, and then the end of an ended driver's output."""
    return Script("check on the job", _driver(name, driver) + _DRIVER_STATE)


def end_driver(name: str, driver: Driver) -> Script:
    return Script("end the job", _driver(name, driver) + _END + 'end GRAFT_DRIVER "$driver"')


def _cluster(name: str) -> str:
    return f'{_ROOT}folder="$root"/{shlex.quote(name)}\n'


def _driver(name: str, driver: Driver) -> str:
    return f'{_cluster(name)}driver="$folder"/drivers/{shlex.quote(driver.id)}\n'


def _variables(given: dict[str, str], ip: str) -> str:
    variables = given | _SETTINGS | ({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} if ip == LOOPBACK else {})
    assignments = shlex.join(f"{name}={value}" for name, value in variables.items())
    if ip != LOOPBACK:
        assignments += f" {_TLS}"
    own = 'GRAFT_CLUSTER="$folder" RAY_AUTH_TOKEN_PATH="$folder/token"'
    return f"unset RAY_AUTH_TOKEN RAY_USE_TLS; export {assignments} {own}"
