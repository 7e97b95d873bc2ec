import os
import random
import resource
import signal
import time

import psutil
import pytest

from marl_wrappers.experiments import run_experiment
from marl_wrappers.vector.channel import Channel
from tests.experiments.reading import GUESS, checkpoints, rows

RUN = "run games:Guess --run-id a --seed 1 --executor q-learning"


@pytest.fixture
def whole(tmp_path):
    """The rows of `RUN` when nothing interrupts it."""

    def play(**settings):
        summaries = run_experiment(
            GUESS, output_dir=tmp_path / "whole", seed=1, executor="q-learning", **settings
        )
        return [rows(summary.folder) for summary in summaries]

    return play


@pytest.fixture
def resume(tmp_path, monkeypatch):
    """Resumes `RUN` in this process, which saves starting one, and gives its rows."""
    monkeypatch.syspath_prepend(tmp_path)

    def play(**settings):
        summaries = run_experiment(
            "games:Guess", output_dir=tmp_path / "runs", run_id="a", resume=True, **settings
        )
        return [rows(summary.folder) for summary in summaries]

    return play


def size(path):
    return path.stat().st_size if path.exists() else 0


def resume_and_kill(shell, line, folder, times, growth):
    """Each kill comes at a random moment, once the rows have grown by so many bytes."""
    rng = random.Random(0)
    for _ in range(times):
        grown = size(folder / "episodes.csv") + growth
        process = shell.start(f"{line} --resume")
        shell.wait_until(lambda grown=grown: size(folder / "episodes.csv") > grown)
        time.sleep(rng.uniform(0, 0.03))
        process.kill()
        process.wait()


def test_kills_at_any_moment_lose_and_double_nothing(shell, tmp_path, whole):
    folder = tmp_path / "runs/a"
    line = f"{RUN} --episodes 1000000 --save-freq 9 --eval-every 4 --wrapper StandardizeReward"
    shell(line, status=-9, env={"SIGNAL_AT": "SIGKILL 8"})
    assert len(rows(folder)) == 2
    assert not (folder / "checkpoints").exists()
    resume_and_kill(shell, line, folder, times=4, growth=1000)
    total = int(checkpoints(folder)[-1].stem.removeprefix("step-")) + 30
    assert shell(f"{RUN} --resume --steps {total} --quiet") == ("", "")
    assert [rows(folder)] == whole(steps=total, eval_every=4, wrappers=[("StandardizeReward", {})])


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
@pytest.mark.sweep_except(lambda name: name == "SIGINT")
def test_a_signal_saves_at_the_episodes_end_and_summarises(shell, tmp_path, whole, resume, name):
    out, err = shell(f"{RUN} --episodes 20", status=130, env={"SIGNAL_AT": f"{name} 11"})
    assert "unfinished" in out
    assert "--resume" in out
    assert "Traceback" not in err
    assert [path.name for path in checkpoints(tmp_path / "runs/a")] == ["step-000000000012.npz"]
    assert resume() == whole(episodes=20)


def test_a_kill_that_also_hits_the_vectors_workers_saves_the_run(shell, tmp_path):
    folder = tmp_path / "runs/a"
    process = shell.start(
        "run games:Guess --learner games:Student --env-workers 1 --steps 1e9 --run-id a"
    )
    shell.wait_until(lambda: size(folder / "episodes.csv"))
    os.killpg(process.pid, signal.SIGTERM)  # as `timeout` and a cluster's scheduler do
    out, err = process.communicate()
    assert process.returncode == 130, out + err
    (saved,) = checkpoints(folder)
    assert int(saved.stem.removeprefix("step-")) == int(rows(folder)[-1]["steps"])


def test_a_second_ctrl_c_saves_no_half_episode_and_the_run_is_locked(
    shell, tmp_path, whole, resume
):
    process = shell.start(f"{RUN} --episodes 20 --save-freq 6", env={"HANG_AT": "11"})
    shell.wait_until((tmp_path / "hanging").exists)
    assert "in use by another process" in shell(f"{RUN} --force", status=1)[1]
    with pytest.raises(ValueError, match="in use by another process"):
        resume()
    assert len(rows(tmp_path / "runs/a")) == 3
    process.send_signal(signal.SIGINT)
    assert "Ctrl-C again" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert "unfinished" in process.communicate()[0]
    assert [path.name for path in checkpoints(tmp_path / "runs/a")] == ["step-000000000006.npz"]
    assert resume() == whole(episodes=20)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_workers_save_on_ctrl_c_and_die_with_a_killed_parent(shell, tmp_path, whole, resume):
    folders = [tmp_path / f"runs/a/run-{n}" for n in range(2)]
    process = shell.start(f"{RUN} --episodes 1000000 --num-runs 2 --num-workers 2")
    shell.wait_until(lambda: all(size(folder / "episodes.csv") for folder in folders))
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    out, err = process.communicate()
    assert (process.returncode, out.count("unfinished")) == (130, 2)
    assert "Traceback" not in err
    assert all(len(checkpoints(folder)) == 1 for folder in folders)

    process = shell.start(f"{RUN} --resume", env={"HANG_AT": "8"})
    shell.wait_until((tmp_path / "hanging").exists)
    children = psutil.Process(process.pid).children(recursive=True)
    assert len(children) >= 2
    process.kill()
    shell.wait_until(lambda: all(map(gone, children)))

    total = max(len(rows(folder)) for folder in folders) + 3
    assert resume(episodes=total, num_workers=0) == whole(episodes=total, num_runs=2)


def test_a_worker_that_dies_is_reported(shell):
    line = f"{RUN} --num-runs 2 --num-workers 2"
    assert "died with exit code -9" in shell(line, status=1, env={"SIGNAL_AT": "SIGKILL 5"})[1]


def test_a_closed_line_that_raises_a_broken_pipe_stops_no_run(tmp_path, whole, monkeypatch):
    transfer, closings = Channel.transfer, []

    def as_on_windows(channel, seconds):
        try:
            return transfer(channel, seconds)
        except ConnectionError:
            closings.append(channel)
            raise BrokenPipeError from None

    monkeypatch.setattr(Channel, "transfer", as_on_windows)
    settings = {"episodes": 5, "num_runs": 3}
    assert whole(num_workers=2, **settings) == whole(run_id="alone", **settings)
    assert len(set(closings)) == 2


@pytest.mark.parametrize(("digits", "full"), [(2, "episodes.csv"), (500, ".npz")])
@pytest.mark.sweep_except(lambda full: full == ".npz")
def test_a_full_disk_is_reported_and_the_run_resumes(shell, tmp_path, whole, resume, digits, full):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))

    line = f"{RUN} --episodes 150 --save-freq 15 --env-args digits={digits}"
    _, err = shell(line, status=1, preexec_fn=limit, env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert f"{full}: File too large" in err
    assert len(err.splitlines()) == 1
    assert checkpoints(tmp_path / "runs/a")
    assert resume() == whole(episodes=150, env_args={"digits": digits})
