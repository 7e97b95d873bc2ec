"""The checks on real backends: no false alarm, and the faults of their releases are found.

Each finding is confirmed here on the raw backend too. `sweep.py` runs all of them at length.
"""

import numpy as np
import pyspiel
import pytest
import supersuit

import marl_wrappers as mw
from marl_wrappers.testing import check_environment
from tests.testing.sweep import FAMILIES

SPREAD = "pettingzoo:mpe/simple_spread-v4"
ZOMBIES = "pettingzoo:butterfly/knights_archers_zombies-v11"
WALKERS = "pettingzoo:sisl/multiwalker-v10"
FORAGING = "gymnasium:lbforaging:Foraging-8x8-2p-2f-v3"
WAREHOUSE = "gymnasium:rware:rware-tiny-2ag-v2"
ONE_OF_EACH_KIND = (
    "classic/tictactoe-v3",
    "classic/rps-v2",
    "mpe/simple_tag-v4",
    "openspiel:kuhn_poker",
    "openspiel:goofspiel",
    "openspiel:chat_game",
    "openspiel:python_dynamic_routing",
    "Foraging-7x7-6p-3f-v3",
    "rware-tiny-1ag-easy-v2",
)
STALE_OBSERVER = {"seed_repeats_when_reused", "snapshots_are_independent"}


def findings(name, max_steps, **options):
    report = check_environment(name, max_steps=max_steps, **options)
    return {result.check: result.status for result in report.failures + report.warnings}


def raw(name, **options):
    return mw.make(name, **options).environment


def _short_sweep():
    slow = ("openspiel:bridge", "colored_trails", "pistonball")  # left to the full sweep
    for family, every, max_steps in (
        ("pettingzoo", 1, 4),
        ("mpe2", 1, 4),
        ("openspiel", 1, 6),
        ("lbforaging", 331, 6),
        ("rware", 83, 6),
    ):
        for name, options in FAMILIES[family]()[::every]:
            if not any(part in name for part in slow):
                yield pytest.param(name, options, max_steps, id="-".join([name, *options.values()]))


@pytest.mark.parametrize(("name", "options", "max_steps"), list(_short_sweep()))
@pytest.mark.sweep_except(lambda name: name.endswith(ONE_OF_EACH_KIND))
def test_no_false_alarm(name, options, max_steps):
    report = check_environment(name, max_steps=max_steps, **options)
    failed = {result.check for result in report.failures}
    if name == "openspiel:chat_game":
        assert report.failures[0].check == "mask_size"
    elif name == "openspiel:python_dynamic_routing":
        assert failed == STALE_OBSERVER, str(report)  # confirmed below
    elif name == ZOMBIES or "Foraging" in name:
        assert failed <= {"seed_repeats_when_reused"}, str(report)  # confirmed below
    else:
        assert not failed, str(report)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("openspiel:kuhn_poker", {}),
        ("openspiel:goofspiel", {}),
        ("pettingzoo:classic/leduc_holdem-v4", {}),
        ("pettingzoo:classic/hanabi-v5", {}),
        ("gymnasium:Taxi", {}),
        ("gymnasium:Blackjack-v1", {}),
        ("gym:CartPole-v1", {}),
        (
            SPREAD,
            {
                "continuous_actions": True,
                "with_state": True,
                "env_preprocess_wrappers": [(mw.RescaleAction, None), (mw.FrameStack, {"n": 2})],
            },
        ),
    ],
)
@pytest.mark.sweep_except(lambda name: name in ("openspiel:goofspiel", "gym:CartPole-v1"))
def test_whole_episodes_raise_no_failure_and_no_warning(name, options):
    assert findings(name, 200, **options) == {}


@pytest.mark.parametrize("game", ["pistonball-v6", "cooperative_pong-v6"])
@pytest.mark.sweep
def test_frozen_observations(game):
    name = f"pettingzoo:butterfly/{game}"
    options = {"n_pistons": 4} if "piston" in game else {}
    assert "observations_change" in findings(name, 5, render_mode=None, **options)
    assert "observations_change" not in findings(name, 5, **options)
    env = raw(name, render_mode=None, **options)
    first = env.reset(seed=0)[0]
    for _ in range(5):
        later = env.step({agent: env.action_space(agent).sample() for agent in env.agents})[0]
    np.testing.assert_equal(later, first)


def test_reused_zombies_do_not_repeat():
    assert findings(ZOMBIES, 30)["seed_repeats_when_reused"] == "failed"
    env = raw(ZOMBIES)

    def play():
        env.reset(seed=0)
        return [env.step(dict.fromkeys(env.agents, 5))[0]["archer_0"] for _ in range(30)]

    assert not np.array_equal(play(), play())


@pytest.mark.sweep
def test_multiwalker_state_raises_after_a_fall():
    assert findings(WALKERS, 120) == {"state_fits_space": "failed"}
    env = raw(WALKERS)
    env.reset(seed=0)
    while env.agents:
        env.step({agent: np.float32([1, -1, 1, -1]) for agent in env.agents})
    with pytest.raises(AttributeError):
        env.state()


def test_mpe_overwrites_an_action():
    assert findings(SPREAD, 30) == {"actions_stay_unchanged": "warning"}
    env = raw(SPREAD)
    env.reset(seed=0)
    actions = {agent: np.array(3) for agent in env.agents}
    env.step(actions)
    assert actions["agent_0"] != 3


@pytest.mark.parametrize(("name", "limit"), [(FORAGING, 50), (WAREHOUSE, 20)])
@pytest.mark.sweep_except(lambda name: name == FORAGING)
def test_time_limit_is_reported_as_termination(name, limit):
    def factory():
        return raw(name, **({"max_steps": limit} if name == WAREHOUSE else {}))

    assert findings(factory, limit + 5)["time_limit_is_truncation"] == "warning"
    env = factory()
    env.reset(seed=0)
    flags = [env.step((0, 0))[2:4] for _ in range(limit)]
    assert flags[-2:] == [(False, False), (True, False)]


@pytest.mark.sweep
def test_reused_foraging_does_not_always_repeat():
    assert findings(FORAGING, 1000)["seed_repeats_when_reused"] == "failed"
    used = raw(FORAGING)
    starts = [(used.reset(seed=n)[0], raw(FORAGING).reset(seed=n)[0]) for n in range(100)]
    assert not all(np.array_equal(*pair) for pair in starts)


def test_chat_game_offers_more_actions_than_it_declares():
    (first, *_) = check_environment("openspiel:chat_game", max_steps=5).failures
    assert (first.check, first.expected) == ("mask_size", "a mask for Discrete(2)")
    assert "(8,)" in first.found


def test_hangman_never_fills_its_tensor():
    assert findings("openspiel:python_hangman", 30) == {"observations_change": "warning"}
    state = pyspiel.load_game("python_hangman").new_initial_state()
    while not state.is_terminal():
        state.apply_action(state.legal_actions()[0])
    assert not any(state.observation_tensor(0))


def test_routing_shows_the_previous_episode():
    name = "python_dynamic_routing"
    assert findings(f"openspiel:{name}", 30) == dict.fromkeys(STALE_OBSERVER, "failed")
    game = pyspiel.load_game(name)
    state = game.new_initial_state()
    start = state.observation_tensor(0)
    state.apply_actions([state.legal_actions(player)[0] for player in range(game.num_players())])
    state.observation_tensor(0)
    assert game.new_initial_state().observation_tensor(0) != start


def test_crowded_warehouse_cannot_be_reset():
    name = "gymnasium:rware:rware-tiny-17ag-easy-v2"
    assert findings(name, 5)["plays_without_error"] == "failed"
    with pytest.raises(ValueError, match="larger sample than population"):
        raw(name).reset(seed=0)


def test_game_that_is_over_at_once():
    assert findings("openspiel:nim(pile_sizes=0;0)", 5)["lists_agents"] == "failed"


@pytest.mark.parametrize(
    ("wrapper", "arguments", "form", "check"),
    [
        (supersuit.frame_stack_v1, None, "parallel", "arrays_stay_unchanged"),
        (supersuit.frame_stack_v2, None, "sequential", "arrays_stay_unchanged"),
        (supersuit.black_death_v3, None, "parallel", "time_limit_is_truncation"),
        (
            supersuit.reward_lambda_v0,
            {"change_reward_fn": lambda reward: reward + 1},
            "sequential",
            "rewards_accumulate",
        ),
    ],
)
@pytest.mark.sweep_except(lambda check: check == "rewards_accumulate")
def test_supersuit(wrapper, arguments, form, check):
    options = {"env_type": form, "max_cycles": 10}
    assert check not in findings(SPREAD, 25, **options)
    assert check in findings(SPREAD, 25, env_preprocess_wrappers=[(wrapper, arguments)], **options)
