"""Starts the controller in a session of its own, passes it this process's stdin and streams, and exits.

The command starts this module by name, on `controller: ssh://host` too.
A fork would not work: on macOS a forked process may crash at its first HTTP request, as it looks up the proxies.
"""

import subprocess
import sys

if __name__ == "__main__":
    request = sys.stdin.buffer.read()  # now, since sshd closes it when this process ends
    command = [sys.executable, "-P", "-m", "graft.launch.control.controller"]
    stdin = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True).stdin
    assert stdin
    with stdin:
        stdin.write(request)
