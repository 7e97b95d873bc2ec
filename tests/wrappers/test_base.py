"""Users' own wrappers, and stacks that share an environment."""

import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from tests.support.playing import assert_fits_specs, assert_same, episode, history, play, returns
from tests.support.scripted import FORMS, Fixed


class Total(mw.ObservationWrapper):
    def transform_space(self, space, group):
        return spaces.Box(4, 36, (1,))

    def transform(self, observation, block):
        return observation.sum(-1, np.float64, keepdims=True)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("vector", [False, True])
def test_a_users_wrapper_is_one_hook_and_a_space(form, vector):
    env = Total(mw.make_vector(FORMS[form], 2) if vector else mw.make(FORMS[form]))
    for timestep, _ in play(env, 30):
        assert_fits_specs(env, timestep)


def test_a_hook_that_loses_the_leading_axes_is_told_so():
    class Careless(Total):
        def transform(self, observation, block):
            return [observation.sum()]

    with pytest.raises(ValueError, match=r"Careless.*leading axes \(3,\)"):
        Careless(mw.make(FORMS["parallel"])).reset()


def test_a_hook_that_makes_fractions_must_declare_them():
    class Scale(mw.ObservationWrapper):
        def transform(self, observation, block):
            return observation / 255

    with pytest.raises(ValueError, match=r"uint8 cannot hold.*transform_space"):
        Scale(mw.wrap(Fixed(spaces.Box(1, 9, (2,), np.uint8)))).reset()


def test_hooks_that_write_in_place_spoil_nothing():
    class Triple(mw.RewardWrapper):
        def transform(self, reward, block):
            reward *= 3
            return reward

    env = Triple(mw.wrap(Fixed()))
    result = mw.make_loop(env, mw.RandomExecutor(env)).run_episode()
    assert (result["mean_episode_return"], result["mean_raw_return"]) == (15, 5)


def test_what_an_action_hook_makes_is_checked_too():
    class Corner(mw.ActionWrapper):
        def transform(self, action, block):
            return action * 0

    env = Corner(mw.make("openspiel:tic_tac_toe"))
    env.reset()
    env.step(4)
    with pytest.raises(mw.IllegalActionError, match="action 0 of agent 'player_1'"):
        env.step(5)


def test_an_action_wrapper_may_change_the_kind_of_space():
    class ThreeLevels(mw.ActionWrapper):
        def transform_space(self, space, group):
            return spaces.Discrete(3)

        def transform(self, action, block):
            return action[..., None] - 1.0

    env = ThreeLevels(mw.wrap(Fixed(action_space=spaces.Box(-1, 1, (1,)))))
    for timestep, actions in episode(env):
        assert_fits_specs(env, timestep)
        if actions:
            assert env.environment.received[-1]["agent_1"] == actions["agent_1"] - 1


def test_repr_shows_the_stack():
    env = mw.FrameStack(mw.ClipReward(mw.make("openspiel:kuhn_poker"), upper_bound=2), 4)
    assert (
        repr(env) == "FrameStack(ClipReward(<openspiel:kuhn_poker, sequential>, upper_bound=2), 4)"
    )


def test_stacks_can_alternate_on_one_environment():
    inner = mw.make(FORMS["parallel"])
    expected, outer = history(inner, 9), mw.FrameStack(inner, 2)
    assert outer.step(None).first()  # it has not seen the episode that is under way
    with pytest.raises(RuntimeError, match="Step that wrapper"):
        inner.step({})
    assert returns(outer) == returns(inner)
    assert_same(history(inner, 9), expected)


def test_an_overridden_step_is_never_bypassed_silently():
    class GymStyle(mw.Wrapper):
        def step(self, action):
            return super().step(action)

    with pytest.raises(TypeError, match="GymStyle overrides step"):
        mw.ClipReward(GymStyle(mw.wrap(Fixed())))
    with pytest.raises(TypeError, match=r"make\(\) or wrap\(\)"):
        mw.ClipReward(Fixed())
    with pytest.raises(TypeError, match="a vector would never call"):
        mw.make_vector(lambda: GymStyle(mw.wrap(Fixed())), 2)


def test_closing_reaches_every_wrapper():
    class Filed(mw.Wrapper):
        def close(self):
            self.closed = True
            super().close()

    inner = Filed(mw.make(FORMS["parallel"]))
    mw.ClipReward(inner).close()
    assert (inner.closed, inner.environment.closes) == (True, 1)


def test_a_wrapper_in_the_options_gets_our_environment_from_the_start():
    class Curious(mw.Wrapper):
        def __init__(self, env):
            self.known = env.groups
            super().__init__(env)

    assert list(mw.wrap(Fixed(), env_preprocess_wrappers=[(Curious, None)]).known) == ["agent"]


@pytest.mark.parametrize(
    "use",
    [
        lambda env: env.reset(),
        lambda env: env.reset(seed=0),
        lambda env: env.step(0),
        lambda env: env.possible_agents,
        lambda env: env.observation_spec(),
        mw.FlattenObservation,
        lambda env: mw.make_loop(env, mw.RandomExecutor(env)),
    ],
)
def test_a_wrapper_that_skips_the_init_of_its_base_is_told_so(use):
    class Forgetful(mw.RewardWrapper):
        def __init__(self, env):
            self.env = env

    with pytest.raises(AttributeError, match=r"Forgetful .* Call super\(\).__init__\(env\)"):
        use(Forgetful(mw.make("openspiel:tic_tac_toe")))
