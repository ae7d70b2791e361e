"""Links, private files, secrets in URLs and lost terminals."""

import os
import signal
import stat
import subprocess
import sys

import numpy as np
import pytest

from graft.core.config import Config, TextRef
from graft.core.errors import InputError, Stopped, describe
from graft.core.output import Output
from graft.core.privacy import allowed_mode
from graft.core.progress import note
from graft.core.redaction import redact
from graft.core.storage import locate, move_tree, remove_tree, write_whole
from graft.models.output import ModelOutput
from graft.weights.header import Tensor
from graft.weights.writer import Writer


class Settings(Config):
    text: TextRef


@pytest.fixture
def linked(tmp_path):
    """An output folder, itself reached through a link, whose `inner` is a link to another's folder."""
    write_whole(locate(tmp_path / "theirs" / "file"), b"theirs")
    (tmp_path / "real").mkdir()
    (tmp_path / "out").symlink_to(tmp_path / "real")
    with Output(tmp_path / "out", "test").claim() as output:
        (tmp_path / "out" / "inner").symlink_to(tmp_path / "theirs")
        yield output.path
    assert {file.name: file.read_bytes() for file in (tmp_path / "theirs").iterdir()} == {"file": b"theirs"}


@pytest.mark.parametrize(
    "change",
    [
        lambda inner: write_whole(inner / "new" / "file", b"ours"),
        lambda inner: remove_tree(inner / "file"),
        lambda inner: move_tree(inner / "file", inner.parent / "taken"),
        lambda inner: Writer(inner, [Tensor("a", "F32", (1,))]).create(),
    ],
)
def test_nothing_is_changed_through_a_linked_folder(linked, change):
    with pytest.raises(InputError, match="inner is a link"):
        change(linked / "inner")


def test_of_a_link_only_the_link_is_removed(linked):
    remove_tree(linked / "inner")
    assert not os.path.lexists(linked / "inner")


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.partial"])
def test_a_linked_shard_is_replaced_and_not_written_through(linked, tmp_path, link, name):
    link(tmp_path / "theirs" / "file", linked / name)
    writer = Writer(linked, [Tensor("a", "F32", (1,))])
    assert not writer.can_resume()  # the file has another size
    writer.create()
    writer.write("a", 0, np.ones(1, np.float32))
    writer.finish()
    assert (linked / "model.safetensors").read_bytes().endswith(np.float32(1).tobytes())


@pytest.mark.parametrize(
    ("source", "folder", "made"), [(0o644, 0o755, 0o644), (0o640, 0o750, 0o640), (0o600, 0o700, 0o600)]
)
def test_an_output_is_as_private_as_its_input(tmp_path, source, folder, made):
    text, out = tmp_path / "text.txt", tmp_path / "out"
    text.write_text("words", encoding="utf-8")
    text.chmod(source)
    out.mkdir()
    out.chmod(0o755)
    with ModelOutput(out, "test", Settings(text=text)).claim():
        assert stat.S_IMODE(out.stat().st_mode) == folder
        (out / "tokens").touch()
        (out / "tokens").chmod(0o644)
    assert stat.S_IMODE((out / "tokens").stat().st_mode) == made


def test_a_closed_folder_makes_its_files_private_for_outputs_outside_it(tmp_path):
    text = tmp_path / "closed" / "text.txt"
    text.parent.mkdir(0o700)
    text.touch()
    text.chmod(0o644)
    assert allowed_mode([str(text)], locate(tmp_path / "out")) & 0o777 == 0o700
    assert allowed_mode([str(text)], locate(text.parent / "out")) & 0o777 == 0o777


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:secret@host/a.txt", "https://***@host/a.txt"),
        ("https://me:se@cret@host:8080/a.txt", "https://***@host:8080/a.txt"),
        ("No https://secret@host/a.txt here", "No https://***@host/a.txt here"),
        ("s3://KEY:sec/ret@bucket/a", "s3://***@bucket/a"),
        ("'https://host/a?download=1&X-Sig=se%2Fcret'.", "'https://host/a?download=1&X-Sig=***'."),
        (r'{"a": "\"https://host/a?key=secret\""}', r'{"a": "\"https://host/a?key=***\""}'),
        *((text, text) for text in ("hf://datasets/org/name@v1/a", "http://host:80/org/name@v1", "ssh://me@host")),
    ],
)
def test_a_url_is_shown_without_its_secrets(text, shown):
    assert redact(text) == shown == redact(shown)


def test_urls_that_may_name_other_files_stay_apart():
    first, renewed, other = (redact(f"https://host/a?version={n}&sig={sig}") for n, sig in ("1a", "1b", "2a"))
    assert first == renewed == redact(first) != other


def test_closing_an_output_is_said_and_its_owner_may_open_it_again(tmp_path, capsys):
    text, out = tmp_path / "text.txt", tmp_path / "out"
    text.touch(0o600)
    out.mkdir()
    for mode in (0o700, 0o755):
        out.chmod(0o755)
        with ModelOutput(out, "test", Settings(text=text)).claim():
            pass
        assert stat.S_IMODE(out.stat().st_mode) == mode
    assert capsys.readouterr().err.count(f"Others may not read {text}") == 1


def test_a_password_reaches_no_message_or_record_and_may_change(tmp_path, capsys):
    url = "https://me:secret@host.invalid/a.txt"
    note(f"Reading {url}")
    with Output(tmp_path, "test", Settings(text=url)).claim() as output:
        output.remember("files", lambda: [url])
    Output(tmp_path, "test", Settings(text=url.replace("secret", "renewed"))).check()
    record = (output.private / "job.json").read_text(encoding="utf-8")
    for text in (capsys.readouterr().err, str(InputError(url, url)), record):
        assert "host.invalid" in text and "secret" not in text


def test_a_stop_that_was_asked_for_is_not_called_an_error():
    assert describe(Stopped("It has stopped.", "Run it again to resume.")) == "It has stopped. Run it again to resume."


GOES_ON = """
import os, signal, sys
from graft.core.process import is_stdout_lost, survive_lost_terminal
from graft.core.progress import warn

survive_lost_terminal()
os.kill(os.getpid(), signal.SIGHUP)
warn("lost")
print("lost", flush=True)
assert is_stdout_lost()
print("still in the buffer at exit")
"""


@pytest.mark.skipif(not hasattr(signal, "SIGHUP") or not os.path.exists("/dev/full"), reason="needs Linux")
@pytest.mark.parametrize("place", ["pipe", "terminal", "full disk"])
def test_lost_output_stops_nothing(place):
    if place == "full disk":
        writer = os.open("/dev/full", os.O_WRONLY)
    else:
        reader, writer = os.pipe() if place == "pipe" else os.openpty()
        os.close(reader)
    code = subprocess.run([sys.executable, "-c", GOES_ON], stdout=writer, stderr=writer).returncode
    os.close(writer)
    assert code == 0
