import json

import numpy as np
import pytest

from marl_wrappers.experiments.config_files import read_config
from marl_wrappers.experiments.schedules import ArgumentSampler, Curriculum, Lesson
from tests.experiments.reading import PERFECT, column

UNIFORM = {"sampler-type": "uniform", "min_value": 1, "max_value": 2}
LESSONS = {"measure": "reward", "thresholds": [3, 7], "parameters": {"prize": [1, 2, 4]}}
YAML = """\
# Prizes
measure: progress
thresholds: [5e-1]
parameters:
  prize: [1e-3, 010]
"""


def draws(**distribution):
    sampler = ArgumentSampler.checked({"resampling-interval": 1, "x": distribution}, "a test")
    return np.array([sampler.draw(seed)["x"] for seed in range(2000)])


def test_draws_have_the_distributions_that_they_name():
    uniform = draws(sampler_type="uniform", min_value=2, max_value=6)
    assert np.quantile(uniform, [0, 0.25, 0.5, 1]) == pytest.approx([2, 3, 4, 6], abs=0.15)
    normal = draws(sampler_type="gaussian", mean=5, st_dev=3)
    assert (normal.mean(), normal.std()) == pytest.approx((5, 3), abs=0.2)
    ranges = draws(sampler_type="multirange_uniform", intervals=[[0, 1], [5, 8]])
    assert not ((ranges > 1) & (ranges < 5)).any()
    assert (ranges <= 1).mean() == pytest.approx(1 / 4, abs=0.03)
    whole = draws(sampler_type="multirange_uniform", intervals=[[1, 2], [7, 7]], integer=True)
    assert np.bincount(whole)[[1, 2, 7]] / 2000 == pytest.approx([1 / 3] * 3, abs=0.03)


def test_drawn_arguments_reach_the_environment_and_statistics_carry_over(run):
    sampler = {"resampling-interval": 6, "prize": UNIFORM}
    wrappers = [("StandardizeObservation", None)]
    folder = run(executor=PERFECT, episodes=6, sampler=sampler, wrappers=wrappers)
    prizes = column(folder, "env/prize")
    assert prizes[::2] == prizes[1::2]
    assert len(set(prizes)) == 3
    assert column(folder, "mean_raw_return") == pytest.approx([3 * prize for prize in prizes])
    assert column(folder, "seen") == [8, 16, 24, 32, 40, 48]


def test_lessons_advance_by_return_after_their_least_length(run):
    folder = run(executor=PERFECT, episodes=6, curriculum=LESSONS | {"min_lesson_length": 2})
    assert column(folder, "lesson") == [0, 0, 1, 1, 1, 1]
    assert column(folder, "mean_raw_return") == [3, 3, 6, 6, 6, 6]
    later = {"executor": PERFECT, "episodes": 1, "curriculum": LESSONS}
    assert column(run("b", lesson=2, **later), "mean_raw_return") == [12]
    assert column(run("c", restore=folder, **later), "lesson") == [1]


@pytest.mark.parametrize(("smoothing", "lessons"), [(False, [0, 1, 1]), (True, [0, 0, 1])])
def test_smoothing_holds_back_one_good_episode(smoothing, lessons):
    curriculum = Curriculum.checked(LESSONS | {"signal_smoothing": smoothing}, "a test")
    lesson = Lesson()
    for episode_return, expected in zip([0, 3.6, 3.6], lessons, strict=True):
        lesson = curriculum.after_episode(lesson, episode_return, 0)
        assert lesson.number == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("suffix", [".yaml", ".json"])
def test_files_as_people_save_them(run, tmp_path, encoding, suffix):
    lessons = {"measure": "progress", "thresholds": [0.5], "parameters": {"prize": [1e-3, 10]}}
    text = YAML if suffix == ".yaml" else json.dumps(lessons, indent="\t").replace("0.001", "1e-3")
    path = (tmp_path / "lessons").with_suffix(suffix)
    path.write_text(text, encoding=encoding, newline="\r\n")
    folder = run(executor=PERFECT, episodes=4, curriculum=path)
    assert column(folder, "mean_raw_return") == pytest.approx([0.003, 0.003, 30, 30])
    path.unlink()
    assert len(column(run(executor=PERFECT, resume=True, episodes=5), "lesson")) == 5


def bomb(line):
    levels = (line.format(n=n, below=", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 30))
    return "\n".join(["a0: &a0 {k: v}", *levels])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "#" * 64_001, "too large"),
        ("a.yaml", bomb("a{n}: &a{n} [{below}]"), "aliases"),
        ("a.yaml", bomb("a{n}: &a{n} {{<<: [{below}]}}"), "aliases"),
        ("a.yaml", "&a [*a]", "aliases"),
        ("a.yaml", "[" * 50_000, "nested too deeply"),
        ("a.json", "[" * 30_000 + "]" * 30_000, "nested too deeply"),
        ("a.yaml", "a: !!python/name:os.getcwd", "constructor"),
        ("a.yaml", "a: 1\na: 2", "'a' is given twice"),
        ("a.json", '{"a": 1, "a": 2}', "'a' is given twice"),
        ("a.json", '{"a": 1,\n"b"}', "line 2"),
        ("a.yaml", "a:\n\tb: 1", r"line 2: found character '\\t'"),
        ("a.yaml", "# nothing", "empty"),
        ("a.yaml", "a: 1\nb: [1:30]", "line 2: 1:30 is no number"),
        ("a.yaml", "a: 1:30.5", "1:30.5 is no number"),
        ("a.yaml", "a:\xa01\nb: 2", "no-break spaces"),
        ("a.yaml", "a: [[low, off]]", "off could be text or a boolean"),
        ("a.yaml", "a: [{b: No}]", "No could be text or a boolean"),
        ("a.yaml", "%YAML 1.1\n---\na: 010", "Remove its %YAML line"),
        ("a.yaml", "a: {<<: {k: 1}, b: 1, b: 2}", "'b' is given twice"),
        ("a.yaml", "a: !!bool x", "does not fit its YAML type.*'x'"),
        ("a.yaml", "a: !!int ''", "does not fit its YAML type"),
        ("a.yaml", "a: !!float x", "float: 'x'"),
        ("a.yaml", "a: !!int [1]", "line 1"),
    ],
    ids=lambda value: value[:20],
)
def test_unreadable_files_are_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match=f"(?s){name}.*{message}"):
        read_config(tmp_path / name)


@pytest.mark.filterwarnings("error")
def test_values_are_read_as_they_are_meant(tmp_path):
    path = tmp_path / "a.yaml"
    path.write_text(
        "---\non: [0_10, 0_9, -010, 0x10, 1_000.5, .5e3, 2024-13-01, '1:30', no, [{on: 'no'}]]"
    )
    expected = {"on": [10, 9, -10, 16, 1000.5, 500.0, "2024-13-01", "1:30", "no", [{"on": "no"}]]}
    assert repr(read_config(path)) == repr(expected)


@pytest.mark.parametrize(
    ("word", "meant"), [("yes", True), ("No", False), ("ON", True), ("off", False)]
)
def test_a_switch_takes_the_words_for_booleans(tmp_path, word, meant):
    path = lessons_file(tmp_path, f"prize: [1, 2]\nsignal_smoothing: {word}")
    assert Curriculum.checked(read_config(path), "a test").signal_smoothing is meant


def test_the_ways_out_of_a_doubtful_value_work(tmp_path):
    path = tmp_path / "a.yaml"
    path.write_text("%YAML 1.2\n---\na: [[false, 'off', !!str off, !!str .5e3, 010]]")
    assert read_config(path) == {"a": [[False, "off", "off", ".5e3", 10]]}


def lessons_file(tmp_path, parameters):
    path = tmp_path / "lessons.yaml"
    path.write_text(f"measure: progress\nthresholds: [0.5]\nparameters:\n  {parameters}")
    return path


def test_an_argument_may_be_spelled_with_hyphens(run, tmp_path):
    path = lessons_file(tmp_path, "max-episode-steps: [2, 3]")
    folder = run(env="gymnasium:CartPole-v1", episodes=2, curriculum=path)
    assert column(folder, "episode_length") == column(folder, "env/max-episode-steps") == [2, 3]


def test_a_factory_that_reads_hyphens_gets_them(run, tmp_path):
    path = lessons_file(tmp_path, "episode-length: [2, 4]")
    folder = run(env="tests.experiments.games:hyphenated", episodes=2, curriculum=path)
    assert column(folder, "episode_length") == [2, 4]


def test_an_argument_that_the_backend_refuses_is_traced_to_its_file(run, tmp_path):
    path = lessons_file(tmp_path, "max_episode_steps: [2, 20.0]")
    with pytest.raises(ValueError, match=r"lessons\.yaml.*'max_episode_steps': 20\.0.*no decimal"):
        run(env="gymnasium:CartPole-v1", episodes=2, curriculum=path)
    with pytest.raises(ValueError, match=r"^There is no wrapper"):  # not the file's fault
        run(env="gymnasium:CartPole-v1", episodes=2, curriculum=path, wrappers=[("No", {})])


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("g: {sampler-type: uniform, min_valu: 1}", "g: unknown key 'min_valu'"),
        ("g: {sampler-type: unifrom}", "g.sampler-type: 'unifrom'"),
        ("g: {mean: 1}", "g.sampler_type: Field required"),
        ("parameters: {g: {sampler-type: gaussian, st-dev: x}}", "parameters.g.st-dev: "),
    ],
)
def test_a_fault_is_placed_by_the_keys_of_the_file(run, tmp_path, text, place):
    (tmp_path / "a.yaml").write_text(f"resampling-interval: 3\n{text}")
    with pytest.raises(ValueError, match=rf"a\.yaml, {place}"):
        run(sampler=tmp_path / "a.yaml")


def test_a_few_aliases_work(tmp_path):
    (tmp_path / "a.yaml").write_text("a: &x {k: 1}\nb: {<<: *x, j: 2}")
    assert read_config(tmp_path / "a.yaml") == {"a": {"k": 1}, "b": {"k": 1, "j": 2}}


def sampling(**arguments):
    return {"sampler": {"resampling-interval": 3, **arguments}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"curriculum": LESSONS | {"treshold": 1}}, "Did you mean 'thresholds'"),
        ({"curriculum": LESSONS | {"measure": "rewrd"}}, "'reward'"),
        ({"curriculum": LESSONS | {"thresholds": [1]}}, "2 lessons, but 'prize' has 3"),
        ({"curriculum": LESSONS | {"measure": "progress"}}, "from 0 to 1"),
        ({"curriculum": LESSONS | {"parameters": {"digits": [2, 2, 3]}}}, "change .* specs"),
        ({"curriculum": LESSONS, "lesson": 3}, "lessons are 0 to 2"),
        ({"curriculum": LESSONS, **sampling(prize=UNIFORM)}, "both set 'prize'"),
        ({"sampler": {"resampling-intervall": 3, "prize": UNIFORM}}, "Did you mean 'resampling"),
        (sampling(prise=UNIFORM), "Did you mean 'prize'"),
        (sampling(prize=UNIFORM | {"sampler-type": "gausian"}), "Did you mean 'gaussian'"),
        (sampling(prize=UNIFORM | {"max_valu": 3}), "Did you mean 'max_value'"),
        (sampling(prize=UNIFORM | {"min_value": 3}), "lower end first"),
        (sampling(prize=UNIFORM | {"mean": 3}), "uniform takes"),
        (sampling(prize=UNIFORM | {"min_value": "0,5"}), "valid number.*'0,5'"),
    ],
)
def test_bad_configs_are_refused_before_any_file(run, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        run(**settings)
    assert not list(tmp_path.iterdir())


def test_a_draw_that_changes_the_specs_is_an_error(run):
    digits = UNIFORM | {"min_value": 2, "max_value": 9, "integer": True}
    with pytest.raises(ValueError, match=r"change .* specs"):
        run(**sampling(digits=digits))
