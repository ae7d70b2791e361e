from types import SimpleNamespace

import pytest

from graft.core import progress as progress_module
from graft.core.hosts import THIS_PROCESS, Host
from graft.core.progress import Message, Position, filtered, listen, note, progress, quiet, warn


def show_on(screen, monkeypatch):
    display = progress_module.Display(screen)
    monkeypatch.setattr(progress_module, "_stderr_display", lambda: display)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress_module, "time", clock)
    show_on(progress_module.Lines(), monkeypatch)
    return clock


def test_a_listener_hears_everything_and_a_failure_closes_the_bar():
    events = []
    listen(events.append)
    try:
        with pytest.raises(KeyError), progress("work", 5, "steps", done=2) as bar:
            warn("careful")
            bar.advance()
            raise KeyError
    finally:
        listen(None)
    assert Message("careful", warning=True) in events
    assert events[-1] == Position("work", 3, 5, "steps", closed=True)


def test_a_log_gets_a_line_now_and_then_with_an_eta_that_ignores_start_up(clock, capsys):
    with progress("train", 100, "steps") as bar:
        for clock.now in range(600, 621):
            bar.advance(detail="loss 2")
    with progress("read", 2e9, "bytes", done=5e8):
        note("[b]plain[/b]")
    assert capsys.readouterr() == (
        "",
        "train: 1/100 steps, loss 2\n"
        "train: 17/100 steps, ETA 0:01:23, loss 2\n"
        "train: 21/100 steps, ETA 0:01:19, loss 2\n"
        "[b]plain[/b]\n"
        "read: 500.0 MB of 2.0 GB\n",
    )


def test_on_a_terminal_users_text_stays_text(monkeypatch, capsys):
    show_on(progress_module._Live(), monkeypatch)
    with progress("[/a]", 2, "files") as bar:
        warn("[red]runs/a:smile:b")
        bar.advance(2)
    shown = capsys.readouterr().err
    assert "warning: [red]runs/a:smile:b" in shown and "[/a]: 2/2 files" in shown


def test_this_process_is_one_host_that_yields_each_result_as_it_ends():
    assert THIS_PROCESS.together(lambda host: host) == [Host(0, 1)]
    assert next(THIS_PROCESS.spread(lambda task: 6 // task, [2, 0])) == (0, 3)


def test_quiet_shows_only_warnings_and_listeners_still_get_metrics(clock, capsys):
    events = []
    with quiet(), filtered(lambda event: events.append(event) or True), progress("train", 2, "steps") as bar:
        note("hidden")
        warn("shown")
        bar.advance(detail="loss 2.5", metrics={"loss": 2.5})
    note("shown again")
    assert capsys.readouterr().err == "warning: shown\nshown again\n"
    assert Position("train", 1, 2, "steps", "loss 2.5", metrics={"loss": 2.5}) in events
