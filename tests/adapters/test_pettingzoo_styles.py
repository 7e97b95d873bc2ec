"""PettingZoo environments as they are written, and its own wrappers beneath the adapter."""

import numpy as np
import pytest
import supersuit
from gymnasium import spaces
from pettingzoo.utils import wrappers

import marl_wrappers as mw
from marl_wrappers.testing import check_environment
from tests.support.playing import assert_same, by_agent, episode, history, returns
from tests.support.replays import plain, replay_pettingzoo
from tests.support.scripted import FORMS, Fixed, ScriptedAEC

pytestmark = pytest.mark.filterwarnings("error", "ignore::DeprecationWarning")


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sweep_except(lambda form, nested: nested == (form == "sequential"))
def test_a_mask_that_the_space_does_not_declare(form, nested):
    class Tutorial(FORMS[form]):
        def observation_space(self, agent):
            return super().observation_space(agent)["observation"]

    ours, declared = (mw.wrap(game(nested=nested)) for game in (Tutorial, FORMS[form]))
    assert_same(history(ours, 40), history(declared, 40))
    results = check_environment(lambda: Tutorial(nested=nested), max_steps=50).results
    statuses = {each.check: each.status for each in results}
    assert statuses["observation_shape"] == statuses["mask_size"] == "passed"


@pytest.mark.parametrize("form", FORMS)
def test_the_api_without_the_base_class(form):
    members = {}
    for base in reversed(FORMS[form].__mro__[:-1]):
        members |= {key: value for key, value in vars(base).items() if key[:2] != "__"}
    bare = type("Bare", (), {**members, "__init__": FORMS[form].__init__})
    assert mw.wrap(bare()).env_type == form
    assert_same(history(mw.wrap(bare()), 40), history(mw.wrap(FORMS[form]()), 40))


@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_an_end_by_all_alone(form, truncated):
    class ByAll(FORMS[form]):
        def advance(self, actions):
            rewards, *flags = super().advance(actions)
            flags[truncated]["__all__"] = self.time == 4
            return rewards, *flags

    def game():
        return ByAll(lives={"a": (0, 2, False), "b": (0, 99, False), "c": (0, 99, False)})

    env = mw.wrap(raw := game())
    discounts = {}
    for timestep, _ in episode(env):
        discounts |= {agent: each[2] for agent, each in by_agent(env, timestep).items()}
    assert (raw.time, discounts) == (4, {"a": 0, "b": truncated, "c": truncated})
    assert returns(env) == raw.returns
    statuses = {each.check: each.status for each in check_environment(game, max_steps=30).results}
    assert statuses["episode_ends"] == statuses["plays_without_error"] == "passed"


def test_a_flag_for_all_changes_nothing_where_each_agent_has_its_own():
    class Both(ScriptedAEC):
        def advance(self, actions):
            rewards, terminations, truncations = super().advance(actions)
            return rewards, terminations | {"__all__": self.time == 4}, truncations

    lives = dict.fromkeys("abcd", (0, 4, False))
    assert_same(*(history(mw.wrap(game(lives=lives)), 40) for game in (Both, ScriptedAEC)))


def test_one_number_for_an_entry_of_one_and_a_misfit_names_its_entry():
    def game(speed):
        raw = Fixed(spaces.Dict(car=spaces.Dict(speed=spaces.Box(0, 9, (1,)))))
        raw.observe = lambda agent: {"car": {"speed": speed}}
        return raw

    seen = mw.wrap(game(np.array(3))).reset().observation["agent_1"].observation
    assert_same(seen, {"car": {"speed": np.float32([3])}})
    seen = mw.make_vector(lambda: game(3.0), 2).reset().observation["agent"].observation
    assert seen["car"]["speed"].shape == (2, 2, 1)
    with pytest.raises(mw.BackendError, match=r"entry 'car', in its entry 'speed', .* \(2,\)"):
        mw.wrap(game([1, 2])).reset()


def test_two_adapters_may_name_one_backend():
    class Pennies(mw.ParallelAdapter):
        def __init__(self):
            coins = {"a": spaces.Discrete(2)}
            super().__init__(coins, coins, environment=rules)

        def reset(self, seed, options):
            return mw.JointStep({"a": 0})

        def step(self, actions):
            return mw.JointStep(actions, actions)

    rules = object()
    venv = mw.make_vector(Pennies, 2)
    venv.reset()
    assert venv.step({"a": [[0], [1]]}).reward["a"].tolist() == [[0], [1]]
    only = Pennies()
    with pytest.raises(ValueError, match="one environment twice"):
        mw.make_vector(lambda: only, 2)


@pytest.mark.parametrize("masks", ["observation", "info"])
def test_an_illegal_move_ends_the_game_under_pettingzoos_wrapper(masks):
    entries = [(wrappers.TerminateIllegalWrapper, {"illegal_reward": -7})]
    raw = ScriptedAEC(masks, lives=dict.fromkeys("ab", (0, 50, False)))
    env = mw.wrap(raw, env_preprocess_wrappers=entries, check_actions=False)
    assert returns(env) == raw.returns
    timestep = env.reset(seed=1)
    while timestep.observation.legal_actions.all():
        timestep = env.step(0)
    culprit = env.current_agent
    timestep = env.step(timestep.observation.legal_actions.argmin())
    closing = {env.current_agent: timestep.reward}
    timestep = env.step(None)
    assert timestep.last()
    assert (closing | {env.current_agent: timestep.reward})[culprit] == -7


def test_a_wrapper_that_resets_by_itself_is_refused_with_the_reason():
    entries = [(wrappers.MultiEpisodeEnv, {"num_episodes": 2})]
    env = mw.make("pettingzoo:classic/tictactoe-v3", env_preprocess_wrappers=entries)
    with pytest.raises(mw.BackendError, match="in play again"):
        returns(env)


@pytest.mark.parametrize(
    ("wrapper", "options"),
    [
        (supersuit.frame_skip_v0, {"num_frames": 2}),
        (supersuit.sticky_actions_v0, {"repeat_action_probability": 0.5}),
        (supersuit.delay_observations_v0, {"delay": 2}),
        (supersuit.max_observation_v0, {"memory": 2}),
        (supersuit.frame_stack_v2, {}),
        (supersuit.agent_indicator_v0, {}),
        (supersuit.clip_reward_v0, {}),
    ],
)
def test_supersuit_beneath_the_adapter_is_what_it_is_alone(wrapper, options):
    def game(form):
        name = "pettingzoo:mpe/simple_spread-v4"
        return wrapper(mw.make(name, env_type=form, max_cycles=6).environment, **options)

    replay_pettingzoo(mw.wrap(game("parallel")), game("parallel"))
    env, raw = mw.wrap(game("sequential")), game("sequential")
    for timestep, action in episode(env):
        if action is None:
            raw.reset(seed=0)
        else:
            raw.step(None if any(raw.last(False)[2:4]) else plain(action))
        seen, reward, *_ = raw.last()
        assert (env.current_agent, timestep.reward) == (raw.agent_selection, np.float32(reward))
        assert_same(timestep.observation.observation, np.float32(seen))


class PaysVectors(wrappers.BaseWrapper):
    """Like MOMAland's turn-based games, whose rewards are vectors from the reset on."""

    def __init__(self, vector):
        super().__init__(ScriptedAEC())
        self.vector = vector

    @property
    def rewards(self):
        return {agent: self.vector([paid, 0]) for agent, paid in self.env.rewards.items()}


@pytest.mark.parametrize("vector", [np.array, list])
def test_a_vector_as_a_turns_reward_is_refused_as_in_the_parallel_form(vector):
    with pytest.raises(mw.BackendError, match=r"reward of agent .* must be one number"):
        returns(mw.wrap(PaysVectors(vector)))
    report = check_environment(lambda: PaysVectors(vector), max_steps=20)
    assert {each.check: each.status for each in report.results}["closes_twice"] == "passed"
    assert not report.passed and "ambiguous" not in str(report)
