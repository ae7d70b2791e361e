"""The script that each host of a slice runs as root when it boots.

Google's API has no time limit for a running slice, so the slice deletes itself: at the deadline, or once no job has
used it for a while. That ends the bill when the controller's machine sleeps or has died.
"""

import math
import shlex

ORPHAN_SECONDS = 1800  # longer than the controller keeps a slice idle, and than the save before it moves there
CHECK_SECONDS = 30
ROOTS = "/tmp/graft-[0-9]*"  # of `ssh.scripts`, for any user
CLAIMED = "/var/lib/graft-claimed"  # marks a persistent slice that was set up. Unlike /tmp, it outlasts a reboot

_HUGE_PAGES = "echo always >/sys/kernel/mm/transparent_hugepage/enabled\n"  # libtpu starts and stops faster

# A slice is in use while a driver runs on it, or while it is part of a Ray cluster whose head is another host.
# The controller sets the time of `.wanted` while it sets a host up.
_WATCH = """\
is_locked() {{ [ -d "$1" ] && ! flock -sn "$1" true; }}
is_in_use() {{
  if [ -e {claimed} ]; then return 0; fi
  for driver in {roots}/*/drivers/*; do if is_locked "$driver"; then return 0; fi; done
  for mark in {roots}/*/joined; do if is_locked "${{mark%/*}}"; then return 0; fi; done
  return 1
}}
delete_slice() {{
  {login} | curl -fsS -m 60 -X DELETE -H @- {url}
}}
watch() {{
  used=$(date +%s)
  while sleep {check_seconds}; do
    now=$(date +%s)
    if is_in_use; then used=$now; fi
    for time in $(stat -c %Y {roots}/.wanted 2>/dev/null); do
      if [ "$time" -gt "$used" ]; then used=$time; fi{claim}
    done
    if {is_over}; then delete_slice && return; fi
  done
}}
watch </dev/null >/dev/null 2>&1 &
"""

_LOGIN = """curl -fsS -m 60 -H 'Metadata-Flavor: Google' \\
    "http://${GCE_METADATA_HOST:-metadata.google.internal}/computeMetadata/v1/instance/service-accounts/default/token" |
    sed -nE 's/.*"access_token" *: *"([^"]+)".*/Authorization: Bearer \\1/p'"""


def startup_script(url: str, huge_pages: bool, release_time: float, persistent: bool) -> str:
    """Returns the script of the queued resource at `url`. A `persistent` slice counts as in use once it is set up."""
    limits = [f"[ $((now - used)) -gt {ORPHAN_SECONDS} ]"]
    if math.isfinite(release_time):
        limits.append(f'[ "$now" -ge {int(release_time)} ]')
    watch = _WATCH.format(
        roots=ROOTS,
        claimed=CLAIMED,
        claim=f"; touch {CLAIMED}" if persistent else "",
        login=_LOGIN if url.startswith("https:") else "true",  # no credentials go unencrypted
        url=shlex.quote(f"{url}?force=true"),
        check_seconds=CHECK_SECONDS,
        is_over=" || ".join(limits),
    )
    return "#!/bin/bash\n" + (_HUGE_PAGES if huge_pages else "") + watch
