"""In a zero-sum game the mean over agents never changes, so nothing may go by it."""

import pytest

from marl_wrappers.experiments import plot_runs
from tests.experiments.reading import PERFECT, column, rows

KUHN = "openspiel:kuhn_poker"
UNDECLARED = "pettingzoo:classic/tictactoe-v3"


@pytest.mark.parametrize("game", [KUHN, "tests.experiments.games:Balanced", UNDECLARED])
def test_stop_at_is_refused_without_an_opponent(run, game):
    settings = {"env": game, "eval_every": 1, "episodes": 30}
    with pytest.raises(ValueError, match=r"tells --stop-at nothing.*--eval-opponent, or without"):
        run(stop_at=0, **settings)
    assert rows(run("opposed", stop_at=0, eval_opponent="random", **settings))
    assert rows(run("plain", **settings))


def test_stop_at_is_refused_when_it_is_added_later(run):
    run(env=UNDECLARED, eval_every=1, episodes=5)
    with pytest.raises(ValueError, match="tells --stop-at nothing"):
        run(env=UNDECLARED, resume=True, stop_at=0, episodes=30)


@pytest.mark.parametrize(
    ("game", "parameters"), [(KUHN, {"players": [2, 2]}), (UNDECLARED, {"screen_height": [9, 9]})]
)
def test_lessons_by_return_are_refused(run, game, parameters):
    lessons = {"measure": "return", "thresholds": [0], "parameters": parameters}
    with pytest.raises(ValueError, match=r"tells the curriculum nothing.*measure: progress"):
        run(env=game, curriculum=lessons, eval_every=5, eval_opponent="random")
    lessons |= {"measure": "progress", "thresholds": [0.5]}
    assert column(run("b", game, curriculum=lessons, episodes=4), "lesson") == [0, 0, 1, 1]


def test_stop_at_in_a_game_without_a_constant_sum(run):
    assert len(rows(run(executor=PERFECT, stop_at=3, evaluate=True))) == 10


def test_looking_for_a_constant_sum_leaves_a_game_with_masks_as_it_is(run):
    watched = run("watched", UNDECLARED, episodes=3, evaluate=True, stop_at=9)
    assert rows(watched) == rows(run("plain", UNDECLARED, episodes=3, evaluate=True))


@pytest.mark.parametrize("game", [KUHN, UNDECLARED])
def test_the_plot_has_a_line_for_each_agent(run, game):
    folder = run(env=game, episodes=12)
    (axes,) = plot_runs(folder, smooth=1).axes
    names = [name for name in rows(folder)[0] if name.startswith("return/")]
    assert [line.get_ydata().tolist() for line in axes.lines] == [column(folder, n) for n in names]
    labels = [text.get_text() for text in axes.get_legend().get_texts()]
    assert labels == [f"{folder}, {name}, train" for name in names]


def test_the_plot_of_any_other_game_has_the_mean(run):
    folder = run(episodes=12)
    (line,) = plot_runs(folder, smooth=1).axes[0].lines
    assert line.get_ydata().tolist() == column(folder, "mean_raw_return")


def test_a_return_that_is_no_number_does_not_make_the_mean_constant(tmp_path):
    lines = ["phase,episodes,steps,mean_raw_return,return/a,return/b", "train,1,1,nan,nan,0"]
    lines += ["train,2,2,1,2,0", "train,3,3,2,4,0"]
    (tmp_path / "episodes.csv").write_text("\n".join(lines))
    (line,) = plot_runs(tmp_path, smooth=1).axes[0].lines
    assert line.get_xydata().tolist() == [[2, 1], [3, 2]]
