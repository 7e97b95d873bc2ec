import io
import re
from pathlib import Path

import pytest

from marl_wrappers.cli.printing import ProgressBar, print_summary
from marl_wrappers.experiments import RunSummary, run_experiment


class Terminal(io.StringIO):
    def isatty(self):
        return True


def one_of_five(index, steps):
    """Of 100 steps each."""
    folder = Path(f"run-{index}")
    return RunSummary(folder, 0, "unfinished", 0, steps, steps / 100, 1, None, None, None, None, 5)


def last_frame(monkeypatch, *reports):
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    bar = ProgressBar(hidden=False)
    for steps in reports:
        bar.show([one_of_five(*each) for each in enumerate(steps)])
    bar.close()
    return terminal.getvalue().rpartition("\r")[2]


def test_the_bar_counts_the_runs_that_have_not_begun(monkeypatch):
    assert re.match(r" 30%.* 150/500 ", last_frame(monkeypatch, [0], [0, 0], [100, 50]))


def test_resumed_steps_do_not_count_for_the_speed(monkeypatch):
    frame = last_frame(monkeypatch, [80], [80, 70])
    assert "150/500" in frame
    assert re.search(r"(\?|0\.00)step/s", frame)


@pytest.mark.parametrize("shown", [2, 3])
def test_the_summary_of_several_runs(tmp_path, capsys, shown):
    summaries = run_experiment(
        "openspiel:kuhn_poker", output_dir=tmp_path, episodes=1, num_runs=3, seed=7
    )
    print_summary(summaries[:shown], interrupted=shown < 3)
    out = capsys.readouterr().out
    assert len(re.findall(r"experiment's seed +7", out)) == shown
    assert ("1 of 3 runs have not had their turn" in out) == (shown == 2)
