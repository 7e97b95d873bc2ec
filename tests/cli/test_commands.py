import contextlib
import json
import os
import pty
import termios

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image, ImageSequence

import marl_wrappers as mw
from tests.experiments.reading import column, rows, scalars


@pytest.mark.parametrize("line", ["--help", "run --help"])
def test_help_imports_nothing_heavy(shell, line):
    out, err = shell(line, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {each.rpartition("|")[2].strip() for each in err.splitlines()}
    assert "Usage:" in out
    assert "typer" in imported
    assert not imported & {"numpy", "pydantic", "rich", "ruamel", "gymnasium", "tqdm", "filelock"}


def test_list(command):
    found = command("list 'TIC*toe'")[0].split()
    assert {"openspiel:tic_tac_toe", "pettingzoo:classic/tictactoe-v3"} <= set(found)
    assert all("toe" in each.lower() for each in found)


def test_inspect_shows_specs_after_wrappers_and_names_as_they_are(command):
    out, _ = command("inspect games:Guess --wrapper FrameStack:n=4 --env-args digits=7 name=[/red]")
    assert "[/red]_0, [/red]_1" in out
    assert "float32 (4, 1), from 0 to 7" in out
    assert "7 values" in out


def test_check_reports_and_sets_the_exit_status(command):
    assert json.loads(command("check openspiel:kuhn_poker --json --max-steps 50")[0])["passed"]
    assert not json.loads(command("check games:Unseeded --json --max-steps 20", status=1)[0])[
        "passed"
    ]


def test_check_outlives_a_crash_and_keeps_prints_out_of_the_report(shell, tmp_path):
    (tmp_path / "fatal.py").write_text(
        "import os\ndef game():\n    print('bye')\n    os._exit(7)\n"
    )
    out, err = shell("check fatal:game --json --hang-timeout 100", status=1)
    assert "exit code 7" in json.loads(out)["results"][0]["found"]
    assert "bye" in err
    shell("check fatal:game --no-isolate", status=7)


def test_check_passes_on_the_backends_own_max_steps_and_keeps_the_id(command):
    line = "check gymnasium:CartPole-v1 --json --max-steps 5 --env-args max_steps=3"
    out, _ = command(line, status=1)
    assert "unexpected keyword argument 'max_steps'" in out
    assert "gymnasium:CartPole-v1" in json.loads(out).values()


def test_collect_writes_the_same_batch_at_any_worker_count(shell, tmp_path):
    line = "collect games:Guess --steps 50 --num-envs 4 --seed 1 --num-workers {0} -o new/{0}.npz"
    for workers in (0, 2):
        assert "50 steps" in shell(line.format(workers) + " --env-args prize=5")[0]
    batch = mw.SampleBatch.load(tmp_path / "new/0.npz")
    assert (batch.env_steps, batch.agent_steps) == (50, 100)
    right = batch["default"]["action"] == batch["default"]["observation"][:, 0]
    assert batch["default"]["reward"].tolist() == (5 * right).tolist()
    assert batch == mw.SampleBatch.load(tmp_path / "new/2.npz")


def test_runs_have_the_same_rows_at_any_worker_count_and_are_plotted(shell, command, tmp_path):
    line = "run games:Guess --executor games:Habit --episodes 20 --seed 3 --num-runs 3"
    assert shell(f"{line} --run-id one --quiet") == ("", "")
    assert shell(f"{line} --run-id two --num-workers 2")[0].count("finished") == 3
    one, two = ([rows(tmp_path / f"runs/{id}/run-{n}") for n in range(3)] for id in ("one", "two"))
    assert one == two
    assert one[0] != one[1] != one[2]
    command("plot runs/one runs/two/run-0")
    with Image.open(tmp_path / "curves.png") as picture:
        colors = {color for _, color in picture.convert("RGB").getcolors(10**6)}
    assert {(31, 119, 180), (255, 127, 14)} <= colors


def test_events_and_videos_match_the_rows_after_a_kill(shell, tmp_path):
    line = "run games:Guess --run-id a --episodes 12 --seed 1 --save-freq 9"
    outputs = "--tensorboard --dump-gifs --dump-mp4"
    shell(f"{line} {outputs}", status=-9, env={"SIGNAL_AT": "SIGKILL 17"})
    folder = tmp_path / "runs/a"
    (folder / "videos/episode-000000099.gif").touch()  # as from an episode that is played again
    assert shell("run games:Guess --run-id a --load --no-summary") == ("", "")
    returns = column(folder, "mean_episode_return")
    expected = list(zip(range(3, 37, 3), returns, strict=True))
    assert scalars(folder, "train/mean_episode_return") == expected
    best = [n + 1 for n, value in enumerate(returns) if value > max(returns[:n], default=-1)]
    assert len(best) > 1
    names = [f"episode-{n:09d}.{kind}" for n in best for kind in ("gif", "mp4")]
    assert sorted(path.name for path in (folder / "videos").iterdir()) == names
    colors = [(60 * time, 100, 200) for time in range(4)]
    with Image.open(folder / "videos" / names[-2]) as gif:
        shown = [frame.convert("RGB").getpixel((3, 3)) for frame in ImageSequence.Iterator(gif)]
    assert shown == colors
    about, *frames = imageio_ffmpeg.read_frames(folder / "videos" / names[-1])
    assert about["size"] == (22, 16)
    np.testing.assert_allclose([list(frame[:3]) for frame in frames], colors, atol=12)


@pytest.mark.parametrize(
    ("flag", "env", "styled"),
    [("", {}, True), ("--no-color", {}, False), ("", {"NO_COLOR": "1"}, False)],
)
@pytest.mark.sweep_except(lambda env: not env)
def test_a_terminal_gets_a_bar_and_a_summary(shell, monkeypatch, flag, env, styled):
    monkeypatch.delenv("NO_COLOR", raising=False)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    line = f"run games:Guess --episodes 5 {flag}"
    shell.start(line, env={"TERM": "xterm", **env}, stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while more := terminal.read(4096):
            shown += more
    assert shown.startswith(b"Starting...")
    assert b"100%" in shown
    assert b"runs/games-Guess: finished" in shown
    assert (b"\x1b[" in shown) == styled


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("rnu", 2, "Did you mean 'run'"),
        ("run games:Guess --episods 3", 2, "--episodes"),
        ("run games:Guess --set epsilon", 1, "takes KEY=VALUE"),
        ("run games:Guess --env-args prize=2 --episodes 3", 1, "put --episodes before it"),
        ("run games:Guess --sampler missing.yaml", 1, "missing.yaml"),
        ("check games:Guess --no-isolate --hang-timeout 5", 1, "Leave --no-isolate out"),
        ("check openspiel:kuhn_pokr", 1, "Did you mean 'kuhn_poker'"),
        ("collect games:Guess --steps 1 -o new/a.npz --wrapper TimeLimt", 1, "'TimeLimit'"),
    ],
)
@pytest.mark.sweep_except(lambda line: line.endswith(("--episods 3", "epsilon", "TimeLimt")))
def test_mistakes_get_a_short_message_and_make_no_file(shell, tmp_path, line, status, message):
    out, err = shell(line, status=status)
    assert message in err
    assert not out
    assert len(err.splitlines()) <= 4
    assert {path.name for path in tmp_path.iterdir()} <= {"games.py", "__pycache__"}


def test_text_gets_its_type_and_stays_text_in_quotes(command, tmp_path):
    line = "run games:Guess --run-id a --episodes 1 --executor games:Perfect --set fail=no"
    assert "extra is the text 'no'" in command(f"{line} --env-args extra=no", status=1)[1]
    command(f"{line} --env-args \"extra='no'\"")
    assert column(tmp_path / "runs/a", "extra", str) == ["'no'"]


def test_resume_takes_the_same_command_or_trust(command, tmp_path):
    line = "run games:Guess --executor games:Keeper"
    command(f"{line} --episodes 1")
    command(f"{line} --episodes 2 --resume")
    assert "--trust" in command("run games:Guess --episodes 3 --resume", status=1)[1]
    command("run games:Guess --episodes 3 --resume --trust")
    assert len(rows(tmp_path / "runs/games-Guess")) == 3


def test_tracebacks_come_only_with_debug_and_also_from_workers(shell):
    line = "run games:Guess --executor games:Perfect --set fail=true --force"
    _, short = shell(line, status=1)
    assert "out of ideas" in short
    assert len(short.splitlines()) == 1
    assert "in select_action" in shell(f"{line} --debug --num-runs 2 --num-workers 2", status=1)[1]
