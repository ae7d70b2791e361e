"""Runs graft's commands, given as JSON, without what Windows lacks. Prints each one's exit code on stderr."""

import json
import os
import signal
import sys

import filelock  # noqa: F401  (before fcntl goes: it has another lock for Windows)
import psutil

LACKED = {
    os: "pread preadv pwrite pwritev readv writev copy_file_range sendfile posix_fadvise posix_fallocate fdatasync "
    "fork setsid killpg getuid getpgid sysconf statvfs sched_getaffinity sched_setaffinity register_at_fork nice "
    "mkfifo lockf fchmod uname O_DIRECTORY O_CLOEXEC O_NONBLOCK O_DIRECT O_TMPFILE WNOHANG",
    signal: "SIGKILL SIGHUP SIGUSR1 SIGUSR2 SIGPIPE SIGALRM SIGCHLD SIGQUIT alarm setitimer pthread_kill "
    "pthread_sigmask sigwait",
}


def hide_from_graft(module, names):
    """Libraries still get them: they choose their calls by the system's name, which is not faked for them."""
    hidden = {name: vars(module).pop(name) for name in names if name in vars(module)}

    def look_up(name):
        if name not in hidden or sys._getframe(1).f_globals["__name__"].startswith("graft"):
            raise AttributeError(f"Windows has no {module.__name__}.{name}")
        return hidden[name]

    module.__getattr__ = look_up


def tell_graft_the_system():
    platform = vars(sys).pop("platform")

    def look_up(name):
        if name != "platform":
            raise AttributeError(name)
        return "win32" if sys._getframe(1).f_globals.get("__name__", "").startswith("graft") else platform

    sys.__getattr__ = look_up


def refuse_open_files(event, arguments):
    """Windows neither renames nor deletes a file that is open."""
    if event in ("os.rename", "os.remove", "shutil.rmtree"):
        for path in (os.path.abspath(each) for each in arguments if isinstance(each, str)):
            if any(f"{file.path}/".startswith(f"{path}/") for file in psutil.Process().open_files()):
                raise PermissionError(13, "The file is in use", path)


def fsync_if_writable(descriptor):
    os.write(descriptor, b"")


if __name__ == "__main__":
    os.fsync = fsync_if_writable
    for module, names in LACKED.items():
        hide_from_graft(module, names.split())
    tell_graft_the_system()
    sys.modules |= dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios", "jax", "ray"])
    sys.addaudithook(refuse_open_files)

    from graft.cli import main

    for arguments in json.loads(sys.argv[1]):
        sys.argv[1:] = arguments
        try:
            main()
        except SystemExit as end:
            print("exit", end.code or 0, file=sys.stderr)
