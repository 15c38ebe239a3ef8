"""The progress bar, the choice of an engine, and the errors for guessed keys."""

import contextlib
import io
import re
import sys
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from fedmoo_app.base.log import LiveLog, Progress, print_now
from fedmoo_app.cli.main import app
from fedmoo_app.flower.handover import Handover
from fedmoo_app.launch import api, engine, stream
from fedmoo_app.launch.progress_bar import with_bar
from fedmoo_app.launch.superlink import SuperLink
from fedmoo_app.settings import all_keys

NAME = "[red]ill[/x] :smile:"
HALFWAY = Progress(0.5, "round 5/10", f"test {NAME} 0.9 | 1.0 kB", "0:03 left")


@pytest.fixture
def terminal(monkeypatch):
    """Call it within the test, as pytest replaces stdout once the fixtures are set up."""

    def opened(encoding="utf-8", term="xterm"):
        screen = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
        screen.isatty = lambda: True
        monkeypatch.setattr(sys, "stdout", screen)
        monkeypatch.setenv("TERM", term)
        monkeypatch.setenv("COLUMNS", "80")
        return lambda: re.sub(r"\x1b\[[\d;]*m", "", screen.buffer.getvalue().decode())

    return opened


@pytest.mark.parametrize(("encoding", "city"), [("utf-8", "東京"), ("ascii", r"\u6771\u4eac")])
def test_names_stay_text_and_a_long_line_stays_whole(terminal, encoding, city):
    shown = terminal(encoding)
    with with_bar(print_now) as log:
        log.show(HALFWAY)
        log(f"{NAME} 東京 \x1b[2J {'x' * 90}")
        print("[/own] print", end="", flush=True)
    assert f"{NAME} {city} \\x1b[2J {'x' * 90}\n" in shown() and "[/own] print" in shown()
    assert re.search(rf"round 5/10 .+ test {re.escape(NAME)} 0.9 \| 1.0 kB \| 0:03 left", shown())


def test_the_cursor_comes_back_after_an_interruption(terminal):
    shown = terminal()
    with pytest.raises(KeyboardInterrupt), with_bar(print_now) as log:
        log.show(HALFWAY)
        raise KeyboardInterrupt
    assert shown().rindex("\x1b[?25h") > shown().rindex("\x1b[?25l")


def test_only_a_terminal_that_can_redraw_gets_a_bar(terminal):
    def has_bar(given):
        with with_bar(given) as log:
            return log is not given

    assert not has_bar(print_now)
    terminal(term="dumb")
    assert not has_bar(print_now)
    terminal()
    assert has_bar(print_now) and not has_bar(print)


def test_the_launcher_draws_the_progress_of_flowers_server(terminal, tmp_path, monkeypatch):
    handover, shown = Handover(tmp_path), terminal()

    def server_app():
        handover.log().show(HALFWAY)
        handover.report_summary({})
        yield "Warning: at once."

    process = contextlib.nullcontext(SimpleNamespace(stdout=server_app()))
    monkeypatch.setattr(stream, "supervised", lambda *_: process)
    with with_bar(print_now) as log:
        stream.stream_run(SuperLink({}, handover, ""), tmp_path, [], log)
    assert "Warning: at once.\n" in shown() and "0:03 left" in shown()
    handover.begin(prepares=False)
    assert not isinstance(handover.log(), LiveLog) and handover.progress() is None


@pytest.mark.parametrize(
    ("arguments", "address", "gpus", "expected"),
    [
        ("", "", 0, "local"),
        ("", "local", 1, "local"),
        ("", "", 2, "flower"),
        ("n-sc=1", "", 2, "local"),
        ("", "auto", 0, "flower"),
        ("model=__main__:net", "auto", 2, "local"),
        ("--nodes 2", "", 0, "flower"),
        ("--engine flower", "", 0, "flower"),
        ("--engine local", "auto", 2, "local"),
    ],
)
def test_flower_is_taken_only_where_it_is_called_for(
    monkeypatch, arguments, address, gpus, expected
):
    taken = []
    monkeypatch.setenv("RAY_ADDRESS", address)
    monkeypatch.setattr(engine, "_gpus_here", lambda _: gpus)
    monkeypatch.setattr(engine, "run_on_flower", lambda *_: taken.append("flower"))
    monkeypatch.setattr(api, "_run_here", lambda *_: taken.append("local"))
    monkeypatch.setattr(stream, "exit_on_sigterm", lambda: None)
    CliRunner().invoke(app, ["run", *arguments.split()], catch_exceptions=False)
    assert taken == [expected]


@pytest.mark.parametrize(
    ("arguments", "example"),
    [
        ("lr=0.1", "learning-rate=0.1"),
        ("clients=8", "num-partitions=8"),
        ("NUM_CLIENTS=8", "num-partitions=8"),
        ("epochs=2", "local-epochs=2"),
        ("rounds=9", "num-server-rounds=9"),
        ("batch=16", "batch-size=16"),
        ("budget=5", "budget-mb=5"),
        ("data=a.csv", "dataset=a.csv"),
        ("target=price", "label-column=price"),
        ("local_epochs=2", "local-epochs=2"),
        ("--lr 0.1 seed=1", "learning-rate=0.1"),
        ("--batch_size=16", "batch-size=16"),
        ("--lr seed=1", "learning-rate=0.05"),
        ("rounds 9", "num-server-rounds=9"),
        ("engine=flower", "--engine flower"),
    ],
)
def test_a_guess_is_refused_with_the_right_key(monkeypatch, arguments, example):
    monkeypatch.setattr(stream, "exit_on_sigterm", lambda: None)
    error = CliRunner().invoke(app, ["run", *arguments.split()]).exception
    assert str(error).endswith(f"Example: {example}")


def test_a_guess_stands_for_one_key_and_is_none_itself():
    names = [name for key in all_keys().values() for name in (key.name, *key.guesses)]
    assert len(names) == len(set(names)) > len(all_keys())
