import re

import numpy as np

import marl_wrappers as mw


def test_it_prints_what_it_has_stored(shell, command, tmp_path):
    command("run games:Guess --executor games:Habit --episodes 1 --run-id a")
    line = "collect games:Guess --steps 31 --from-run runs/a -o data"
    assert "--trust" in command(line, status=1)[1]
    out, err = shell(f"{line} --trust")
    (batch,) = mw.Dataset(tmp_path / "data").batches()
    mean = np.mean([list(each.returns.values()) for each in batch.finished_episodes])
    assert "Wrote 31 steps (62 rows) to data" in out
    assert re.search(rf"episodes +10 *\n +mean return +{mean:.5g} *\n", out)
    size = sum(path.stat().st_size for path in tmp_path.glob("data/**/*.*") if path.is_file())
    assert f"{size / 1000:.1f} kB" in out
    assert not err


def test_kill_keeps_what_was_played(shell, tmp_path):
    line = "collect games:Guess --steps 1e12 -o data"
    out, _ = shell(line, status=130, env={"SIGNAL_AT": "SIGTERM 40"})
    assert "Wrote 31 steps" in out
    assert [batch.env_steps for batch in mw.Dataset(tmp_path / "data").batches()] == [31]
