"""A wrapper that overrides `step` is honoured or refused on every path."""

import pytest
from gymnasium import spaces

import marl_wrappers as mw
from tests.support.scripted import Fixed

ACTIONS = {"agent_0": 0, "agent_1": 0}


class Negated(mw.Wrapper):
    def step(self, action):
        return self.negate(super().step(action))

    def negate(self, timestep):
        return timestep._replace(reward={key: -value for key, value in timestep.reward.items()})


@pytest.mark.parametrize(
    "use",
    [
        lambda: mw.RolloutWorker(Fixed, vector_wrappers=[(Negated, None)]),
        lambda: mw.RolloutWorker(Fixed, env_preprocess_wrappers=[(Negated, None)]),
        lambda: mw.to_behaviors(Negated(mw.wrap(Fixed()))),
        lambda: Negated(mw.wrap(Fixed())).send(ACTIONS),
        lambda: Negated(mw.make_vector(Fixed, 2)).send(None),
    ],
)
def test_a_path_that_would_skip_it_refuses_it(use):
    with pytest.raises(TypeError, match=r"Negated overrides step\(\), which .* would never call"):
        use()


def test_every_row_of_a_vector_is_checked():
    wrappers = iter([mw.Wrapper, Negated])
    with pytest.raises(TypeError, match="Negated overrides step"):
        mw.make_vector(lambda: next(wrappers)(mw.wrap(Fixed())), 2)


def test_it_may_override_recv_too():
    class Both(Negated):
        def recv(self):
            return self.negate(super().recv())

    env = Both(mw.wrap(Fixed()))
    env.reset()
    env.send(ACTIONS)
    assert env.recv().reward == env.step(ACTIONS).reward == dict.fromkeys(ACTIONS, -1)


def test_loops_and_single_exports_honour_it():
    env = Negated(mw.wrap(Fixed()))
    result = mw.make_loop(env, mw.RandomExecutor(env)).run_episode()
    assert (result["mean_episode_return"], result["mean_raw_return"]) == (-5, 5)
    exported = mw.to_pettingzoo(env)
    exported.reset()
    assert exported.step(ACTIONS)[1] == dict.fromkeys(ACTIONS, -1)
    exported = mw.to_gymnasium(env, "agent_0")
    exported.reset()
    assert exported.step(0)[1] == -1


def test_the_raw_return_counts_every_repeated_step():
    class Repeat(mw.Wrapper):
        def step(self, action):
            super().step(action)
            return super().step(action)

    env = Repeat(mw.wrap(Fixed(length=6)))
    result = mw.EnvironmentLoop(env, mw.RandomExecutor(env)).run_episode()
    assert (result["episode_length"], result["mean_raw_return"]) == (3, 6)


def test_step_may_be_written_with_send_and_recv_if_it_overrides_send():
    class Split(Negated):
        def send(self, action):
            super().send(action)

        def step(self, action):
            self.send(action)
            return self.negate(self.recv())

    env = Split(mw.wrap(Fixed()))
    env.reset()
    assert env.step(ACTIONS).reward == dict.fromkeys(ACTIONS, -1)


@pytest.mark.parametrize(
    ("base", "arguments", "shape"),
    [(mw.FrameStack, [3], (3, 1)), (mw.StandardizeObservation, [], (1,))],
)
def test_a_subclass_may_change_what_a_built_in_wrapper_gets(base, arguments, shape):
    class Cropped(base):
        def transform_space(self, space, group):
            return super().transform_space(spaces.Box(0, 1, (1,)), group)

        def transform(self, observation, block):
            return super().transform(observation[..., :1], block)

    seen = Cropped(mw.wrap(Fixed()), *arguments).reset().observation["agent_0"]
    assert seen.observation.shape == shape
