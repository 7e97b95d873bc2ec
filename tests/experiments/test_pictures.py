import functools
import re
import tracemalloc

import numpy as np
import pytest
from PIL import Image, ImageSequence
from scipy import stats

from marl_wrappers.experiments import plot_runs
from tests.experiments.reading import column

HEADER = "phase,episodes,steps,mean_raw_return\n"


def test_text_is_filmed_too(run):
    folder = run(env="openspiel:tic_tac_toe", episodes=1, dump_gifs=True)
    with Image.open(folder / "videos/episode-000000001.gif") as gif:
        frames = [frame.convert("L").tobytes() for frame in ImageSequence.Iterator(gif)]
    assert len(set(frames)) == column(folder, "episode_length")[0] + 1


def test_filming_does_not_keep_frames_in_memory(run):
    tracemalloc.start()
    try:
        settings = {"episodes": 1, "dump_gifs": True, "env_args": {"length": 100}}
        folder = run(env="tests.experiments.games:Cinema", **settings)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    with Image.open(folder / "videos/episode-000000001.gif") as gif:
        assert gif.n_frames == 101
    assert peak < 30 * 300 * 400 * 3


def test_frames_may_have_one_channel(run):
    settings = {"env": "tests.experiments.games:Grey", "episodes": 1, "dump_gifs": True}
    with Image.open(run(env_args={"extra": 1}, **settings) / "videos/episode-000000001.gif") as gif:
        greys = [frame.convert("L").getpixel((5, 3)) for frame in ImageSequence.Iterator(gif)]
    assert greys == [0, 50, 100, 150]
    with pytest.raises(ValueError, match=r"last axis.*\(4, 6, 7\)"):
        run("b", env_args={"extra": 7}, **settings)


@pytest.mark.parametrize("title", ["", "My run\n\n"])
@pytest.mark.parametrize(("delimiter", "mark"), [",.", ";.", ";,", "\t.", "\t,"])
def test_a_table_from_a_spreadsheet_gives_the_same_plot(tmp_path, title, delimiter, mark):
    text = HEADER + "train,1,10,-1.125\ntrain,2,20,2.5E-01\n"
    path = tmp_path / "episodes.csv"
    path.write_text(title + text.translate({ord(","): delimiter, ord("."): mark}))
    (line,) = plot_runs(path, smooth=1).axes[0].lines
    assert line.get_xydata().tolist() == [[10, -1.125], [20, 0.25]]


def test_a_header_in_capitals_and_with_spaces_is_read(tmp_path):
    (tmp_path / "episodes.csv").write_text(HEADER.upper().replace(",", ", ") + "train, 1, 10, 2")
    assert plot_runs(tmp_path).axes[0].lines[0].get_xydata().tolist() == [[10, 2]]


@pytest.mark.parametrize("row", ["train;1;1,500;0.5", "train;1;1.500;2", "train;1;5;1.500,5"])
def test_a_mark_for_thousands_is_not_taken_for_a_decimal_point(tmp_path, row):
    (tmp_path / "episodes.csv").write_text(HEADER.replace(",", ";") + row)
    with pytest.raises(ValueError, match="no other marks"):
        plot_runs(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "train,1,1.000,1\ntrain,2,2.000,2\n",
        HEADER + 'train,1,"1,000",1\ntrain,2,"2,000",2\n',
        HEADER.replace(",", ";") + "train;1;1.000;0,5\ntrain;2;2.000;0,25\n",
        HEADER.replace(",", ";") + "train;1;10;1.000\ntrain;2;20;0,25\n",
        HEADER.replace(",", ";") + "train;1;10;1.000\ntrain;2;20;2.000\n",
    ],
)
def test_whole_thousands_are_not_taken_for_ones(tmp_path, text):
    path = tmp_path / "episodes.csv"
    path.write_text(text)
    with pytest.raises(ValueError, match=r"'1.000' in episode 1.*may mark thousands"):
        plot_runs(path)
    path.write_text(re.sub(r"[.,]000", "000", text))
    assert 1000 in plot_runs(path, smooth=1).axes[0].lines[0].get_xydata()[0]


def table(folder, text):
    folder.mkdir(parents=True)
    (folder / "episodes.csv").write_text(HEADER + text)


def test_a_curve_is_the_mean_of_the_runs_with_their_spread(tmp_path):
    folder = tmp_path / "$\\x$"
    table(folder / "run-0", "heatup,1,10,0\ntrain,2,20,2\neval,2,20,5\neval,2,20,7\ntrain,3,3")
    table(folder / "run-1", "heatup,1,10,2\ntrain,2,20,8\ntrain,3,30,10\n")
    (axes,) = plot_runs([folder], tmp_path / "curves.svg", smooth=2).axes
    training, evaluation = (line.get_xydata().tolist() for line in axes.lines)
    assert training == [[10, 1], [20, 3], [30, 9]]
    assert evaluation == [[20, 6]]
    band = axes.collections[0].get_paths()[0].vertices
    assert np.unique(band, axis=0).tolist() == [[10, 0], [10, 2], [20, 1], [20, 5], [30, 9]]
    assert "<svg" in (tmp_path / "curves.svg").read_text()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("train,1,1,0\n", {"metric": "mean_return"}, "Did you mean 'mean_raw_return'"),
        ('train,1,1,"0,5"\n', {}, "'0,5' in episode 1.*decimal point"),
        ("train,1,1\ntrain,2,2,0\n", {}, "line 2 has 3 cells"),
        ("train,1,1,0\nTotal,1,1,0\n", {}, "line 3.*'Total'"),
        ("", {}, "no episode"),
    ],
)
def test_a_table_that_cannot_be_plotted_names_the_cause(tmp_path, text, options, message):
    table(tmp_path / "a", text)
    with pytest.raises(ValueError, match=message):
        plot_runs(tmp_path / "a", tmp_path / "curves.png", **options)
    assert not (tmp_path / "curves.png").exists()


def test_a_mistyped_run_gets_a_near_match(tmp_path):
    table(tmp_path / "first", "")
    with pytest.raises(ValueError, match=r"frist is not a run.*Did you mean .*first"):
        plot_runs(tmp_path / "frist")


def test_an_evaluation_counts_whole_however_little_is_smoothed(tmp_path):
    table(tmp_path / "run", "eval,1,10,0\neval,1,10,3\neval,1,10,9\neval,2,20,1\n")
    (line,) = plot_runs(tmp_path / "run", smooth=2).axes[0].lines
    assert line.get_xydata().tolist() == [[10, 4], [20, 5]]


@pytest.mark.parametrize("count", [1, 2, 5, 8])
def test_the_interquartile_mean_and_its_interval_are_those_of_scipy(tmp_path, count):
    rng = np.random.default_rng(count)
    steps = [np.cumsum(rng.integers(1, 9, 12)) for _ in range(count)]
    values = rng.normal(size=(count, 12))
    for run in range(count):
        pairs = zip(steps[run], values[run], strict=True)
        table(tmp_path / f"run-{run}", "".join(f"train,1,{x},{y}\n" for x, y in pairs))
    (axes,) = plot_runs(tmp_path, smooth=1, aggregate="iqm").axes
    grid, line = axes.lines[0].get_data()
    assert (grid[0], grid[-1]) == (max(x[0] for x in steps), min(x[-1] for x in steps))
    on_grid = np.array([np.interp(grid, x, y) for x, y in zip(steps, values, strict=True)])
    np.testing.assert_allclose(line, stats.trim_mean(on_grid, 0.25))
    assert len(axes.collections) == (count > 1)
    if count > 1:
        statistic = functools.partial(stats.trim_mean, proportiontocut=0.25)
        expected = stats.bootstrap([on_grid], statistic, method="percentile", rng=0)
        corners = axes.collections[0].get_paths()[0].vertices
        edges = [[edge(corners[corners[:, 0] == x, 1]) for x in grid] for edge in (min, max)]
        assert np.abs(np.array(edges) - expected.confidence_interval).mean() < 0.03


def test_runs_with_one_evaluation_each_give_one_interquartile_mean(tmp_path):
    for run, value in enumerate([0, 1, 3, 100]):
        table(tmp_path / f"run-{run}", f"eval,1,{10 + run},{value}\n")
    assert plot_runs(tmp_path, aggregate="iqm").axes[0].lines[0].get_xydata().tolist() == [[13, 2]]
    with pytest.raises(ValueError, match="'mean' or 'iqm'"):
        plot_runs(tmp_path, aggregate="median")
