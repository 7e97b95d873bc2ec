"""The state from observations, the backend's time limit and the user's masks."""

import functools
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from marl_wrappers.testing import check_environment
from tests.support.batched import ALONE, BATCHED
from tests.support.playing import assert_fits_specs, assert_same, by_agent, episode, play
from tests.support.scripted import FORMS, Fixed, ScriptedParallel

pytestmark = pytest.mark.filterwarnings("error", "ignore::DeprecationWarning")
LIVES = {"a": (0, 2, False), "b": (0, 4, False), "c": (1, 4, False)}
FORAGING = "gymnasium:lbforaging:Foraging-8x8-2p-2f-coop-v3"


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("parallel", {}),
        ("parallel", {"keep_all_agents": True}),
        ("parallel", {"env_type": "sequential"}),
        ("sequential", {}),
    ],
)
def test_the_state_is_all_observations_with_zeros_for_the_absent(backend, options, seed):
    raw = FORMS[backend](masks="info", nested=True, unequal=True)
    env = mw.FrameStack(mw.wrap(raw, with_state="observations", **options), 2)
    for timestep, _ in episode(env, seed):
        assert_fits_specs(env, timestep)
        hides_leavers = "keep_all_agents" in options and not timestep.last()
        parts = []
        for agent, (birth, end, _) in raw.lives.items():
            space = raw.observation_space(agent)
            present = birth <= raw.time <= end - hides_leavers
            absent = np.zeros(spaces.flatdim(space))
            parts.append(spaces.flatten(space, raw.seen[agent]) if present else absent)
        assert_same(env.extras["state"], np.float32(np.concatenate(parts)))


@pytest.mark.parametrize(
    ("form", "more"),
    [("parallel", {}), ("parallel", {"keep_all_agents": True}), ("sequential", {})],
)
@pytest.mark.sweep_except(lambda more: not more)
def test_a_batched_simulator_gives_what_each_row_would_alone(form, more):
    options = {"with_state": "observations", "backend_time_limit": 6, "nested": True, **more}
    venv = mw.make_vector(BATCHED[form], 5, **options)
    streams = iter(range(5))
    rows = mw.make_vector(lambda nested: ALONE[form](next(streams), nested=nested), 5, **options)
    for timestep, action in play(venv, 120):
        assert_same(timestep, rows.reset() if action is None else rows.step(action))
        assert_same(venv.extras, rows.extras)


def test_the_state_of_a_game_whose_observations_share_a_buffer():
    ours, own = (mw.make("openspiel:leduc_poker", with_state=x) for x in ("observations", True))
    for first, second in zip(episode(ours), episode(own), strict=True):
        assert_same(first[0], second[0])
        assert_same(ours.extras["state"], own.extras["state"].ravel())


def endings(env):
    """Each agent's discount and whether it has a legal action, on its closing timestep."""
    found = {}
    acting = set()
    for timestep, _ in episode(env):
        for agent, (seen, _, discount) in by_agent(env, timestep).items():
            if seen.terminal and (agent in acting or env.env_type == "sequential"):
                found.setdefault(agent, (discount, seen.legal_actions.any()))
            acting.update([] if seen.terminal else [agent])
    return found


@pytest.mark.parametrize("backend", [*FORMS.values(), *BATCHED.values()])
@pytest.mark.parametrize("limit", [2, 4, 5])
def test_only_an_end_on_the_limit_is_a_truncation(backend, limit):
    env = mw.make(backend, lives=LIVES, backend_time_limit=limit)
    for _ in range(2):
        assert endings(env) == {"a": (0, False), **dict.fromkeys("bc", (limit == 4,) * 2)}


def test_the_limit_counts_the_backends_own_steps():
    env = mw.make(ScriptedParallel, lives=LIVES, backend_time_limit=4, env_type="sequential")
    assert endings(env) == {"a": (0, False), "b": (1, True), "c": (1, True)}
    nim = mw.make("openspiel:nim(pile_sizes=1;1)", backend_time_limit=2)
    assert endings(nim) == {"player_0": (1, True), "player_1": (1, True)}


@pytest.mark.parametrize(
    ("name", "limit"), [(FORAGING, 50), ("gymnasium:rware:rware-tiny-2ag-v2", 500)]
)
def test_foraging_and_warehouses_get_a_state_and_an_honest_time_limit(name, limit):
    env = mw.make(name, with_state="observations", backend_time_limit=limit)
    *earlier, (last, _) = episode(env)
    assert (len(earlier), last.discount) == (limit, {"agent_0": 1, "agent_1": 1})
    assert_same(
        env.extras["state"], np.hstack([olt.observation for olt in last.observation.values()])
    )


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    ("backend", "form"), [("parallel", None), ("parallel", "sequential"), ("sequential", None)]
)
def test_a_function_gives_the_masks_that_the_backend_keeps_elsewhere(backend, form, seed):
    shared = np.zeros(4, np.int8)

    def hidden_mask(raw, agent):
        assert raw.time < raw.lives[agent][1] or raw.lives[agent][2], "it has terminated"
        shared[:] = raw.legal[agent]
        return shared

    ours = mw.wrap(FORMS[backend](masks=None), env_type=form, legal_actions_fn=hidden_mask)
    own = mw.wrap(FORMS[backend](masks="info"), env_type=form)
    assert_same(list(episode(ours, seed)), list(episode(own, seed)))


def second_only(backend, agent):
    return np.arange(backend.action_space[0].n) == 1


def test_it_replaces_the_backends_mask_and_cannot_make_openspiel_play_an_illegal_move():
    env = mw.make("openspiel:tic_tac_toe", legal_actions_fn=lambda *_: [1] + [0] * 8)
    assert env.reset().observation.legal_actions.tolist() == [True] + [False] * 8
    with pytest.raises(mw.IllegalActionError, match="masked"):
        env.step(1)
    env.step(0)
    with pytest.raises(mw.IllegalActionError):
        env.step(0)


def test_the_options_reach_workers_the_checks_and_the_command():
    options = {"with_state": "observations", "backend_time_limit": 50}
    options["legal_actions_fn"] = "tests.stepping.test_options:second_only"
    with mw.RolloutWorker(
        FORAGING, num_envs=2, num_workers=1, rollout_fragment_length=60, **options
    ) as worker:
        batch = worker.sample()["default"]
    assert (batch["action"] == 1).all()
    assert (batch["discount"] == 1).all()
    assert batch["state"].shape[1:] == (24,)
    report = check_environment(FORAGING, max_steps=120, **options)
    assert {each.check: each.status for each in report.results}[
        "time_limit_is_truncation"
    ] == "passed"
    command = [sys.executable, "-m", "marl_wrappers", "inspect", FORAGING, "--env-args"]
    command += [f"{key}={value}" for key, value in options.items()]
    assert "(24,)" in subprocess.check_output(command, text=True)


def test_our_keywords_are_ours_and_a_factorys_own_are_bound():
    def factory(backend_time_limit=1, max_steps=0):
        return ScriptedParallel(lives={"a": (0, backend_time_limit + max_steps, False)})

    env = mw.make(
        functools.partial(factory, backend_time_limit=3), backend_time_limit=7, max_steps=4
    )
    *earlier, (last, _) = episode(env)
    assert (len(earlier), last.discount) == (7, {"a": 1})


@pytest.mark.parametrize(
    ("factory", "options", "message"),
    [
        (Fixed, {"with_state": "observation"}, "True, False or 'observations'"),
        (Fixed, {"with_state": True}, "with_state='observations'"),
        (lambda: Fixed(spaces.Text(3)), {"with_state": "observations"}, "holds no numbers"),
        (Fixed, {"backend_time_limit": 0}, "at least 1"),
        (Fixed, {"backend_time_limit": 2.5}, "an integer"),
        (Fixed, {"legal_actions_fn": [1, 0]}, r"function of \(backend, agent\)"),
        (Fixed, {"legal_actions_fn": lambda *_: [1]}, "action mask of agent 'agent_0'"),
        (BATCHED["parallel"], {"legal_actions_fn": second_only}, "batched simulator"),
        (lambda: mw.wrap(Fixed()), {"backend_time_limit": 3}, "wrapped already"),
        (lambda: mw.wrap(Fixed()), {"legal_actions_fn": second_only}, "wrapped already"),
    ],
)
def test_bad_options(factory, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mw.make(factory, **options).reset()
