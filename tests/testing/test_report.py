"""What a user sees: reports, replays, expected failures, budgets and pytest cases."""

import functools
import json
import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from pettingzoo import ParallelEnv

import marl_wrappers as mw
from marl_wrappers.factory import Recipe
from marl_wrappers.testing import check_environment, parametrize_with_checks, reproduce
from marl_wrappers.testing.checks import CHECKS
from tests.testing import broken
from tests.testing.games import Drift, Race, Sticks
from tests.testing.results import results_of

ROOT = Path(__file__).parents[2]


def test_failure_says_where_what_and_how_to_replay():
    result = results_of(broken.OvershootsGoal, seed=5)["observation_bounds"]
    env = broken.OvershootsGoal()
    env.reset(seed=result.seed)
    peaks = []
    for actions in result.actions:
        observations = env.step(actions)[0]
        peaks.append(max(seen["observation"][0] for seen in observations.values()))
    assert max(peaks[:-1]) <= 1
    assert observations[result.agent]["observation"][0] == 1.125
    assert result.step == len(result.actions)
    assert result.expected == "observation['observation'] within [0.0, 1.0]"
    assert result.found == "1.125 at [0]"
    for part in ("observation_bounds", result.agent, f"step {result.step}", result.fix):
        assert part in str(result)
    assert f"seed {result.seed}, actions [{result.actions[0]}" in str(result)


def test_exception_has_its_traceback_and_replays_and_other_checks_run():
    results = results_of(broken.MaskOffByOne)
    result = results["plays_without_error"]
    assert "in take\n" in result.traceback
    assert list(result.actions[-1]) == [result.agent]
    assert results["observation_bounds"].status == results["closes_twice"].status == "passed"
    env = mw.make(broken.MaskOffByOne)
    timestep = env.reset(seed=result.seed)
    with pytest.raises(ValueError, match=result.found.removeprefix("ValueError: ")):
        for actions in result.actions:
            while timestep.observation.terminal:
                timestep = env.step(None)
            timestep = env.step(actions[env.current_agent])
    assert actions is result.actions[-1]


def test_one_cause_is_shown_once_and_named_by_the_checks_that_it_blocks():
    report = check_environment(broken.ResetsWithoutInfos, max_steps=30)
    assert [result.check for result in report.failures] == ["plays_without_error"]
    assert str(report).count("Traceback") == 1
    assert "wrappers_stack: blocked by plays_without_error" in str(report)
    assert {result.blocked_by for result in report.skipped} == {"plays_without_error"}
    assert (
        results_of(broken.ShortFinalObservation)["step_gives_mid"].blocked_by == "observation_shape"
    )


def test_two_causes_are_both_shown_and_an_expected_failure_hides_nothing():
    def game():
        return mw.RewardLambda(mw.wrap(broken.DoublesAfterReset()), lambda reward: reward * np.nan)

    failed = [result.check for result in check_environment(game, max_steps=30).failures]
    assert failed == ["observation_dtype", "step_gives_mid"]
    known = {"observation_bounds": "known"}
    assert (
        results_of(broken.OvershootsGoal, expected_failures=known)["timesteps_fit_specs"].status
        == "failed"
    )


def test_seed_failure_shows_where_and_how_the_values_differ():
    result = results_of(broken.SeedsOnlyOnce)["seed_repeats_when_reused"]
    pattern = (
        r"observation\['observation'\]\[2\] is (\S+) instead of (\S+) \(1 of 3 entries differ\)"
    )
    found, expected = map(np.float32, re.fullmatch(pattern, result.found).groups())
    assert found == np.float32(np.random.default_rng(result.seed).random()) != expected


def test_lines_carry_partials_wrappers_and_the_backends_own_seed():
    options = {"env_preprocess_wrappers": [(mw.FrameStack, {"n": 2})], "env_type": "sequential"}
    result = results_of(functools.partial(broken.DoublesAfterReset), **options)["observation_dtype"]
    assert "FrameStack, {'n': 2})]" in result.reproduction
    with pytest.raises(AssertionError, match="FAILED observation_dtype"):
        exec(result.reproduction, {})
    result = results_of(Recipe.of("gymnasium:CartPole-v1", {"seed": 3}))["loads"]
    with pytest.raises(AssertionError, match="unexpected keyword argument 'seed'"):
        exec(result.reproduction, {})
    result = results_of(factory := type("Local", (broken.PaysStranger,), {}))["agents_are_possible"]
    assert "# Set `factory`" in result.reproduction
    with pytest.raises(AssertionError, match="referee"):
        exec(result.reproduction, {"factory": factory})
    assert reproduce(Race, "agents_are_possible", max_steps=9).status == "passed"
    with pytest.raises(ValueError, match="Did you mean 'mask_size'"):
        reproduce(Race, "mask_sise")


class TerminatesOnTimeWithLock(broken.TerminatesOnTime):
    """No copy can tell its time limit from an end."""

    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


def legal_moves(game, agent):
    return Race.mask(game, agent) if isinstance(game, Race) else Sticks.mask(game, agent)


@pytest.mark.parametrize(
    ("factory", "check", "option", "value"),
    [
        (TerminatesOnTimeWithLock, "time_limit_is_truncation", "backend_time_limit", 12),
        (broken.PaysWholeTeam, "gone_agents_not_paid", "keep_all_agents", True),
        (broken.MaskIgnoresWind, "plays_without_error", "legal_actions_fn", legal_moves),
        (broken.MaskOffByOne, "plays_without_error", "legal_actions_fn", legal_moves),
        (broken.StateShrinks, "state_fits_space", "with_state", "observations"),
    ],
)
@pytest.mark.sweep_except(lambda option: option in ("keep_all_agents", "legal_actions_fn"))
def test_the_option_that_a_fix_names_repairs_the_finding(factory, check, option, value):
    shown = "" if callable(value) else repr(value)
    assert f"{option}={shown}" in results_of(factory, max_steps=150)[check].fix
    report = check_environment(factory, max_steps=150, **{option: value})
    assert report.failures + report.warnings == [], str(report)


@pytest.mark.parametrize(
    ("factory", "options"),
    [
        (broken.ReusesBuffers, {"keep_all_agents": True}),
        (broken.ReusesBuffers, {"env_type": "sequential", "backend_time_limit": 12}),
        (broken.ReusesBuffers, {"with_state": "observations", "legal_actions_fn": legal_moves}),
        (broken.AccumulatesTwice, {"with_state": "observations", "legal_actions_fn": legal_moves}),
    ],
)
def test_raw_backend_is_seen_beneath_the_options(factory, options):
    failures = check_environment(factory, max_steps=30, **options).failures
    assert [result.check for result in failures] == [broken.BROKEN[factory]]


def test_what_is_not_exercised_is_skipped():
    results = results_of(broken.Endless)
    for check in ("final_observation_exists", "last_then_reset", "time_limit_is_truncation"):
        assert results[check].status == "skipped"
    assert results_of(Drift)["mask_size"].status == "skipped"
    assert results_of(broken.UnseededWind)["instances_are_independent"].status == "skipped"


def test_environment_without_metadata_or_state_is_no_fault():
    class Plain(Race):
        state, state_space = ParallelEnv.state, None

        @property
        def metadata(self):
            raise AttributeError(name="metadata")

    assert results_of(Plain)["state_fits_space"].status == "skipped"


def test_nothing_passes_if_the_environment_does_not_load():
    report = check_environment(Race, lanes=3)
    assert [result.check for result in report.failures] == ["loads"]
    assert "lanes" in report.failures[0].found
    assert len(report.skipped) == len(CHECKS) - 1


def test_vector_is_refused_with_the_way_out():
    (failure,) = check_environment(lambda: mw.make_vector(Race, num_envs=2)).failures
    assert "factory of one of its rows" in failure.found


def test_raw_backend_is_seen_beneath_our_wrappers():
    def wrapped():
        return mw.FrameStack(mw.FlattenObservation(mw.wrap(broken.DoublesAfterReset())), 2)

    options = {"env_preprocess_wrappers": [(mw.StandardizeObservation, None)], "with_state": True}
    for report in (
        check_environment(wrapped, max_steps=20),
        check_environment(broken.DoublesAfterReset, max_steps=20, **options),
    ):
        assert [(each.check, each.step) for each in report.failures] == [("observation_dtype", 1)]


def test_factory_that_returns_one_object_is_found_out():
    only = Sticks()
    assert results_of(lambda: only)["instances_are_independent"].status == "failed"


def test_expected_failure_is_reported_with_its_reason_and_does_not_fail():
    expected = {"observation_dtype": "doubles for now", "mask_size": "was wrong once"}
    report = check_environment(broken.DoublesAfterReset, max_steps=20, expected_failures=expected)
    assert report.passed
    assert "expected failure observation_dtype: doubles for now" in str(report)
    assert "passed mask_size: it is expected to fail (was wrong once)" in str(report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"expected_failures": {"mask_sise": "typo"}}, "Did you mean 'mask_size'"),
        ({"expected_failures": ["mask_size"]}, "check: reason"),
        ({"max_steps": 0}, "max_steps must be an integer of at least 1"),
        ({"hang_timeout": 0}, "hang_timeout must be"),
        ({"seed": -1}, "seed must be"),
        ({"env_type": "turns"}, "env_type must be"),
    ],
)
def test_bad_arguments_are_errors_and_not_findings(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        check_environment(Race, **options)


def test_instance_or_lone_id_is_refused():
    with pytest.raises(TypeError, match="function that makes an environment"):
        check_environment(Race())
    with pytest.raises(TypeError, match="Give a list"):
        parametrize_with_checks("openspiel:kuhn_poker")


def test_report_is_json_and_repeats():
    first, second = (
        check_environment(broken.SecondBoatInDoubles, seed=np.int64(3), max_steps=20).to_dict()
        for _ in range(2)
    )
    assert json.loads(json.dumps(first, allow_nan=False)) == second
    assert (first["version"], first["passed"], first["seed"]) == (1, False, 3)
    (failure,) = [result for result in first["results"] if result["status"] == "failed"]
    assert (failure["check"], failure["agent"]) == ("observation_dtype", "agent_1")
    assert np.shape(failure["actions"][0]["agent_0"]) == (1,)


@pytest.mark.parametrize("max_steps", [1, 200])
def test_budget_bounds_the_steps_and_every_instance_is_closed(max_steps):
    steps, unclosed = [], set()

    class Counted(broken.Endless):
        def __init__(self):
            super().__init__()
            unclosed.add(self)

        def step(self, actions):
            steps.append(self)
            return super().step(actions)

        def close(self):
            unclosed.discard(self)

    assert check_environment(Counted, max_steps=max_steps).passed
    assert len(steps) <= 25 * max_steps
    assert not unclosed


def test_check_environment_needs_no_pytest():
    code = (
        "import sys; sys.modules['pytest'] = None\n"
        "from marl_wrappers.testing import check_environment\n"
        "assert check_environment('openspiel:kuhn_poker', max_steps=9).passed"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_each_check_is_a_pytest_case(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "from marl_wrappers.testing import parametrize_with_checks\n"
        "from tests.testing.broken import DoublesAfterReset, FixedSeed, PaysStranger\n"
        "@parametrize_with_checks(\n"
        "    [DoublesAfterReset, FixedSeed, PaysStranger, 'openspiel:kuhn_poker'],\n"
        "    max_steps=120, expected_failures={'agents_are_possible': 'the referee'})\n"
        "def test_it(factory, check):\n"
        "    check(factory)\n"
    )
    chosen = "dtype or seed_has or are_possible or state_fits"
    command = [sys.executable, "-m", "pytest", "-v", "-o", f"pythonpath='{ROOT}'", "-k", chosen]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    outcomes = dict(re.findall(r"^test_mine.py::test_it\[(.+)\] (\w+)", output.stdout, re.M))
    assert len(outcomes) == 16
    assert {case: outcome for case, outcome in outcomes.items() if outcome != "PASSED"} == {
        "DoublesAfterReset-observation_dtype": "FAILED",
        "PaysStranger-agents_are_possible": "XFAIL",
        "openspiel:kuhn_poker-state_fits_space": "SKIPPED",
    }
    assert "AssertionError: FAILED observation_dtype (agent 'player_0', step 1)" in output.stdout
    assert "FixedSeed: WARNING seed_has_effect" in output.stdout


def cases_of(*arguments, **options):
    return {case.id: case.values for case in parametrize_with_checks(*arguments, **options).args[1]}


def test_ids_name_the_cases():
    games = [functools.partial(Race), functools.partial(Race)]
    for ids in (["calm", "windy"], lambda game: "calm" if game is games[0] else "windy"):
        cases = cases_of(iter(games), ids=ids)
        assert [cases[f"{name}-loads"][0] for name in ("calm", "windy")] == games
    for ids in (["calm"], "ab"):
        with pytest.raises(ValueError, match="each of the 2 environments"):
            cases_of(games, ids=ids)


def test_blocked_case_fails_with_its_cause_unless_that_was_shown():
    cases = cases_of([broken.ResetsWithoutInfos], ids=["game"])
    factory, check = cases["game-mask_size"]
    with pytest.raises(AssertionError, match="FAILED plays_without_error"):
        check(factory)
    factory, check = cases["game-step_gives_mid"]
    with pytest.raises(pytest.skip.Exception, match="blocked by plays_without_error"):
        check(factory)


def test_manual_lists_every_check():
    manual = (ROOT / "docs" / "conformance.md").read_text(encoding="utf-8")
    assert [check.name for check in CHECKS if f"`{check.name}`" not in manual] == []


def test_the_replay_lines_work_in_the_script_that_defines_the_game(tmp_path):
    script = """
from marl_wrappers.testing import check_environment
from tests.testing import broken
class Mine(broken.ResetsWithoutInfos): ...
(failure,) = check_environment(Mine, max_steps=5).failures
assert failure.fix.startswith("Follow the traceback. reset()")
print(failure.reproduction)
exec(failure.reproduction)
"""
    root = Path(__file__).parents[2]
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=root, capture_output=True, text=True, check=False
    )
    assert "# Run this where Mine is defined." in run.stdout
    assert "AssertionError: FAILED plays_without_error" in run.stderr
