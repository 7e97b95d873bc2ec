"""`run --learner` as a process: its flags, signals and kills."""

import pytest

from marl_wrappers.experiments import run_experiment
from tests.cli.test_interruptions import resume_and_kill, size
from tests.experiments.reading import checkpoints, column, rows

RUN = "run games:Scored --learner games:Student --num-envs 4 --run-id a --seed 1"


@pytest.fixture
def resume(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    settings = {"output_dir": tmp_path / "runs", "run_id": "a", "learner": "games:Student"}
    return lambda **more: run_experiment("games:Scored", resume=True, **settings, **more)


def test_ctrl_c_saves_at_the_end_of_the_batch(shell, command, tmp_path, resume):
    line = f"{RUN} --steps 1e6 --info total --info first --set slow=1"
    out, err = shell(line, status=130, env={"SIGNAL_AT": "SIGINT 15"})
    assert all(text in out for text in ("unfinished", "steps a second", "--resume"))
    assert "Traceback" not in err
    folder = tmp_path / "runs/a"
    assert [path.name for path in checkpoints(folder)] == ["step-000000000024.npz"]
    assert '"steps": 1000000' in (folder / "settings.json").read_text()
    resume(steps=36)
    assert column(folder, "batches") == [1] * 4 + [2] * 4 + [3] * 4
    assert column(folder, "info/total")[4:] == [3] * 8
    command("plot runs/a --metric info/total --aggregate iqm -o a.png")
    assert size(tmp_path / "a.png")


def test_kills_at_any_moment_leave_no_row_twice(shell, tmp_path, resume):
    folder = tmp_path / "runs/a"
    line = f"{RUN} --steps 1e9 --save-freq 30 --eval-every 8 --eval-episodes 2"
    shell(line, status=-9, env={"SIGNAL_AT": "SIGKILL 15"})
    assert len(rows(folder)) == 4
    resume_and_kill(shell, line, folder, times=3, growth=2000)
    pairs = int(checkpoints(folder)[-1].stem.removeprefix("step-")) // 24 + 2
    resume(steps=24 * pairs)
    found = rows(folder)
    assert [row["phase"] for row in found] == (["train"] * 8 + ["eval"] * 2) * pairs
    trained = [row for row in found if row["phase"] == "train"]
    counts = [[int(row[name]) for name in ("episodes", "batches", "steps")] for row in trained]
    assert counts == [[n + 1, n // 4 + 1, 12 * (n // 4 + 1)] for n in range(8 * pairs)]


@pytest.mark.parametrize("text", ["1.5", "1.000", "1e-3", "0", "nan", "1e999"])
def test_a_count_must_be_whole(command, text):
    assert "no whole number" in command(f"{RUN} --steps {text}", status=2)[1]
