import copy

import numpy as np
import pettingzoo
import pytest
from magent2.environments import battle_v4
from pettingzoo.test.example_envs import generated_agents_env_cust_agentid_v0 as tuple_ids
from pettingzoo.test.example_envs import generated_agents_parallel_v0 as generated

import marl_wrappers as mw
from marl_wrappers.adapters.pettingzoo import known_ids
from tests.support.playing import assert_fits_specs, assert_same, episode, play, returns
from tests.support.scripted import ScriptedAEC

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")
AEC_IDS = [name for name in known_ids() if not name.startswith("atari/")]
PARALLEL_IDS = [name for name in AEC_IDS if name in pettingzoo.parallel_registry]


def shortened(name):
    """Only the classics have no `max_cycles`."""
    return {} if name.startswith("classic/") else {"max_cycles": 8}


def raw_game(form, name):
    """With a render mode, since some games observe a screen that is only drawn then."""
    return pettingzoo.make(form, name, render_mode="rgb_array", **shortened(name))


def assert_matches(seen, discount, observation, terminated, truncated):
    mask = True
    if isinstance(observation, dict):
        observation, mask = observation["observation"], observation["action_mask"]
    assert_same(seen.observation, np.asarray(observation, seen.observation.dtype))
    assert (seen.legal_actions == (False if terminated else mask)).all()
    assert (seen.terminal, discount) == (terminated or truncated, not terminated)


def plain(action):
    return int(action) if np.ndim(action) == 0 else copy.copy(action)


def replay_parallel(env, raw):
    specs, left = (env.reward_spec(), env.discount_spec(), env.observation_spec()), 0
    for timestep, actions in episode(env, seed=3):
        if actions is None:
            observations, rewards, terminations, truncations = raw.reset(seed=3)[0], {}, {}, {}
        else:
            answer = {agent: plain(actions[agent]) for agent in raw.agents}
            observations, rewards, terminations, truncations, _ = raw.step(answer)
        assert_fits_specs(env, timestep, specs)
        assert set(env.agents) == set(raw.agents)
        for agent, seen in timestep.observation.items():
            assert timestep.reward[agent] == np.float32(rewards.get(agent, 0))
            if agent in observations:
                flags = terminations.get(agent, False), truncations.get(agent, False)
                assert_matches(seen, timestep.discount[agent], observations[agent], *flags)
            else:
                assert seen.terminal
                left += 1
    assert not raw.agents
    return left


def replay_aec(env, raw):
    specs, closing = (env.reward_spec(), env.discount_spec(), env.observation_spec()), False
    for timestep, action in episode(env, seed=3):
        if action is None:
            raw.reset(seed=3)
        else:
            raw.step(None if closing else plain(action))
        observation, reward, terminated, truncated, _ = raw.last()
        assert (env.current_agent, timestep.reward) == (raw.agent_selection, np.float32(reward))
        assert_matches(timestep.observation, timestep.discount, observation, terminated, truncated)
        assert_fits_specs(env, timestep, specs)
        closing = terminated or truncated
    raw.step(None)
    assert not raw.agents


def test_the_registry_is_covered():
    assert (len(AEC_IDS), len(PARALLEL_IDS)) == (26, 18)


@pytest.mark.parametrize("name", PARALLEL_IDS)
@pytest.mark.sweep_except(lambda name: "pistonball" not in name)
def test_parallel_replay(name):
    env = mw.make(f"pettingzoo:{name}", **shortened(name))
    replay_parallel(env, raw_game("parallel", name))


@pytest.mark.parametrize("name", AEC_IDS)
@pytest.mark.sweep_except(
    lambda name: not any(slow in name for slow in ("butterfly", "chess", "/go-"))
)
def test_aec_replay(name):
    env = mw.make(f"pettingzoo:{name}", env_type="sequential", **shortened(name))
    replay_aec(env, raw_game("aec", name))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sisl/multiwalker-v10", {"terminate_on_fall": False, "max_cycles": 150}),
        ("butterfly/knights_archers_zombies-v11", {"spawn_delay": 1, "max_zombies": 30}),
    ],
)
@pytest.mark.sweep_except(lambda name: "multiwalker" in name)
def test_replay_with_deaths(name, options):
    env = mw.make(f"pettingzoo:{name}", **options)
    assert replay_parallel(env, pettingzoo.make("parallel", name, **options)) > 0
    env = mw.make(f"pettingzoo:{name}", env_type="sequential", **options)
    replay_aec(env, pettingzoo.make("aec", name, **options))


def test_battle_replays_and_survives_steps_past_its_end():
    def battle():
        return battle_v4.parallel_env(map_size=12, max_cycles=150)

    env = mw.wrap(battle())
    replay_parallel(env, battle())
    assert env.step({}).first()
    assert list(env.groups) == ["red", "blue"]


def test_continuous_actions_replay():
    name, options = "mpe/simple_spread-v4", {"continuous_actions": True, "max_cycles": 5}
    replay_parallel(
        mw.make(f"pettingzoo:{name}", **options), pettingzoo.make("parallel", name, **options)
    )


@pytest.mark.parametrize("make", [generated.parallel_env, tuple_ids.raw_env])
def test_spawning_environments_need_possible_agents(make):
    with pytest.raises(ValueError, match="possible_agents="):
        mw.wrap(make())
    # These draw their agent types from the seed, so learn the agents from a rehearsal.
    raw, everyone = make(), {}
    raw.reset(seed=1)
    for _ in range(31):
        everyone.update(dict.fromkeys(raw.agents))
        if isinstance(raw, pettingzoo.ParallelEnv):
            everyone.update(raw.step(dict.fromkeys(raw.agents, 0))[0])
        else:
            raw.step(None if any(raw.last()[2:4]) else 0)
    env = mw.TimeLimit(mw.wrap(raw, possible_agents=list(everyone)), 20)
    assert len(everyone) > 5
    assert sum(returns(env, seed=1).values()) > 0
    with pytest.raises(mw.BackendError, match="not among its possible agents"):
        list(play(mw.wrap(raw, possible_agents=list(everyone)[:5]), 31, seed=1))


@pytest.mark.parametrize("form", ["parallel", "sequential"])
def test_a_time_limit_is_no_termination(form):
    env = mw.make("pettingzoo:mpe/simple_spread-v4", env_type=form, max_cycles=2, with_state=True)
    *_, (last, _) = episode(env)
    seen, discount = last.observation, last.discount
    if form == "parallel":
        seen, discount = seen["agent_2"], discount["agent_2"]
    assert (seen.terminal, discount, seen.legal_actions.all()) == (True, 1, True)
    assert_same(seen.observation, env.extras["state"][-18:])


@pytest.mark.parametrize("name", ["classic/tictactoe-v3", "classic/rps-v2"])
def test_with_state_needs_a_state(name):
    with pytest.raises(ValueError, match="no state"):
        mw.make(f"pettingzoo:{name}", with_state=True)


def test_a_state_that_fails_after_a_fall_is_refused_if_a_learner_needs_it():
    def states(**options):
        env = mw.make("pettingzoo:sisl/multiwalker-v10", **options)
        return [env.extras["state"].any() for _ in episode(env)]

    with pytest.raises(mw.BackendError, match="with_state='observations'"):
        states(terminate_on_fall=False, with_state=True)
    assert all(states(terminate_on_fall=False, with_state="observations"))
    assert all(states(with_state=True)[:-1])  # a fall ends it for all


def test_the_largest_seeds_work_in_hanabi():
    env = mw.make("pettingzoo:classic/hanabi-v5")
    assert_same(env.reset(seed=2**32 - 1), env.reset(seed=np.uint32(2**32 - 1)))


def test_agents_removed_without_dead_steps_still_get_closing_turns():
    class Abrupt(ScriptedAEC):
        def select(self):
            if any(self.truncations.values()):
                self.agents = []
            super().select()

    raw = Abrupt(lives=dict.fromkeys("abc", (0, 6, True)))
    env = mw.wrap(raw)
    assert returns(env) == raw.returns
    assert [t.discount for t, _ in episode(env) if t.observation.terminal] == [1, 1, 1]


def test_an_agent_that_is_never_removed_is_an_error_and_no_endless_loop():
    class Undead(ScriptedAEC):
        def _was_dead_step(self, action):
            pass

    with pytest.raises(mw.BackendError, match="_was_dead_step"):
        list(play(mw.wrap(Undead()), 50))


@pytest.mark.parametrize(
    ("name", "options"), [("pistonball-v6", {"n_pistons": 4}), ("cooperative_pong-v6", {})]
)
def test_a_game_that_observes_its_screen_gives_real_frames(name, options):
    env = mw.make(f"pettingzoo:butterfly/{name}", max_cycles=4, **options)
    raw = pettingzoo.make(
        "parallel", f"butterfly/{name}", max_cycles=4, render_mode="rgb_array", **options
    )
    replay_parallel(env, raw)
    agent = env.possible_agents[-1]
    assert len({step.observation[agent].observation.tobytes() for step, _ in episode(env)}) > 1


@pytest.mark.parametrize(
    ("name", "options"),
    [("butterfly/cooperative_pong-v6", {"render_mode": None}), ("sisl/pursuit", {})],
)
def test_no_render_mode_is_chosen_against_the_user_or_without_images(name, options):
    assert mw.make(f"pettingzoo:{name}", **options).environment.render_mode is None
