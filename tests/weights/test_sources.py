from io import FileIO

from graft.core.storage import locate
from graft.weights import sources


def test_a_file_that_is_being_closed_is_given_to_no_other_thread(tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(b"abc")
    source, taken = sources.open_source(locate(tmp_path / "file")), []

    class TakenWhileClosing(FileIO):
        def close(self):
            if not taken and not self.closed:
                taken.append(source.held_open())
            super().close()

    monkeypatch.setattr(sources, "FileIO", TakenWhileClosing)
    source.held_open()
    sources._open.cache_clear()
    taken[0].require_unchanged()  # which fails on a closed file
    assert taken[0] is source.held_open()
