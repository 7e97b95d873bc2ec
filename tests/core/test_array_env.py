"""The array form: rows that stand still, layers that step again, and declared memory."""

import copy
import functools

import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from marl_wrappers.arrays.nests import leaves, take
from marl_wrappers.core.array_env import Layer, beneath
from marl_wrappers.core.environment import add_layer, stack_of
from marl_wrappers.core.rows import merge_rows
from marl_wrappers.core.step import LAST
from tests.support.playing import assert_same, history, random_action
from tests.support.rows import row_of
from tests.support.scripted import AGENTS, FORMS, Fixed


class StepsLived(mw.ObservationWrapper):
    def __init__(self, env):
        rows = (env.num_envs,) if env.num_envs else ()
        self.ages = {name: np.zeros((*rows, len(agents))) for name, agents in env.groups.items()}
        super().__init__(env)

    def transform_space(self, space, group):
        assert group in self.groups
        return spaces.Box(0, np.inf, ())

    def transform(self, observation, block):
        ages = self.ages[block.group]
        ages[block.index] += 1
        if block.first is not None:
            ages[block.index] *= ~block.first
        return ages[block.index]


class Mirror(mw.ActionWrapper):
    def transform(self, action, block):
        return block.legal_actions.shape[-1] - 1 - action

    def transform_legal_actions(self, legal_actions, block):
        return legal_actions[..., ::-1]


def wrapped(env):
    env = mw.PadActions(mw.FlattenObservation(env), {"x": AGENTS[:2], "y": AGENTS[:1:-1]})
    env = mw.FrameStack(mw.AppendAgentId(mw.AppendPreviousAction(Mirror(env))), 2)
    return mw.ValidateSpecs(mw.TimeLimit(mw.ClipReward(mw.NormalizeObservation(env)), 5))


def row_of_step(vector, step, place):
    """The reward, discount and observation at one place of a step, as a single one gives them."""
    fields = [
        {block.group: block.reward for block in step.blocks},
        {block.group: block.discount for block in step.blocks},
        {b.group: mw.OLT(b.observation, b.legal_actions, b.terminal) for b in step.blocks},
    ]
    if vector.env_type == "sequential":
        return [take(*field.values(), place) for field in fields]
    return [row_of(vector, field, place) for field in fields]


def joint_actions(vector, actions):
    if vector.env_type == "sequential":
        return [np.array(actions)]
    members = vector.groups.values()
    return [np.array([[row[agent] for agent in agents] for row in actions]) for agents in members]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 2, "restart": True}])
@pytest.mark.parametrize(
    ("inside", "around"),
    [(mw.Wrapper, wrapped), (wrapped, StepsLived), (mw.Wrapper, mw.Wrapper)],
    ids=["around", "inside", "bare"],
)
@pytest.mark.sweep_except(
    lambda form, workers, around: (
        (form, len(workers), around) in {("parallel", 0, StepsLived), ("sequential", 2, wrapped)}
    )
)
def test_some_rows_step_or_reset_while_the_others_stand_still(form, workers, inside, around):
    def make():
        return inside(mw.wrap(FORMS[form](nested=True), with_state=True))

    rng = np.random.default_rng(0)
    singles = [around(make()) for _ in range(5)]
    latest = [single.reset(seed=row) for row, single in enumerate(singles)]
    finished = 0
    with around(mw.make_vector(make, 5, **workers)) as vector:
        vector.reset(seed=range(5))
        arrays = stack_of(vector)
        for _ in range(120):
            rows = np.sort(rng.choice(5, rng.integers(1, 6), replace=False))
            if rng.random() < 0.06:
                step = arrays.reset(None, rows)
                expected = [singles[row].reset() for row in rows]
            else:
                actions = [random_action(singles[row], latest[row], rng) for row in rows]
                step = arrays.step(joint_actions(vector, actions), rows)
                expected = [singles[row].step(a) for row, a in zip(rows, actions, strict=True)]
            for place, (row, timestep) in enumerate(zip(rows, expected, strict=True)):
                assert step.step_type[place] == timestep.step_type
                assert_same(row_of_step(vector, step, place), list(timestep[1:]))
                latest[row] = timestep
            assert [each.row for each in step.finished] == [r for r in rows if latest[r].last()]
            for row, length, returns in step.finished:
                raw = singles[row].environment
                assert length == raw.time
                assert returns == raw.returns
                finished += 1
            for row, single in enumerate(singles):
                assert_same(row_of_step(vector, arrays.awaiting(), row), list(latest[row][1:]))
                assert_same(vector.extras["state"][row], single.extras["state"])
            assert vector.agents == [single.agents for single in singles]
    assert finished > 3


class Twice(Layer):
    """Repeats the actions in the rows whose episode goes on."""

    def send(self, actions, rows=None):
        self.actions = actions
        self.inner.send(actions, rows)

    def recv(self):
        step = self.inner.recv()
        (rows,) = np.nonzero((step.moves > 0) & ~step.has_type(LAST))
        if not len(rows):
            return step
        again = self.inner.step([take(values, rows) for values in self.actions], rows)
        return merge_rows(self.layout, step, again)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_layer_can_step_its_inner_environment_again(workers):
    class Uneven(Fixed):
        def reset(self, seed=None, options=None):
            self.length = seed or self.length
            return super().reset(seed, options)

        def observe(self, agent):
            return [self.time / 10, 0]

    with mw.make_vector(Uneven, 3, workers) as vector:
        repeating = mw.Wrapper(mw.FrameStack(vector, 2))
        add_layer(repeating, Twice(stack_of(repeating).inner))
        env = mw.FrameStack(repeating, 2)
        env.reset(seed=[3, 4, 9])
        env.step({"agent": np.zeros((3, 2))})
        env.send({"agent": np.zeros((3, 2))})
        timestep = env.recv()
    assert timestep.last().tolist() == [True, True, False]
    times = (timestep.observation["agent"].observation[:, 0, :, :, 0] * 10).round()
    assert times.tolist() == [[[1, 2], [2, 3]], [[1, 2], [3, 4]], [[1, 2], [3, 4]]]


@pytest.mark.parametrize("form", FORMS)
def test_declared_memory_is_all_that_the_wrappers_remember(form):
    def make():
        env = mw.FrameStack(mw.AppendPreviousAction(mw.StandardizeReward(mw.make(game))), 4)
        env.seed(0)
        return env

    def memory(env):
        layers = [each for each in beneath(stack_of(env)) if isinstance(each, Layer)]
        return leaves(tuple(layer.memory for layer in layers))

    # Its future does not depend on earlier actions, so only the wrappers tell two runs apart.
    game = functools.partial(FORMS[form], masks=None, lives=dict.fromkeys("ab", (0, 20, True)))
    first, second = make(), make()
    for env, action in ((first, 1), (second, 2)):
        for given in [None, *[action] * 3, *[0] * 3]:
            env.step(given if form == "sequential" else dict.fromkeys("ab", given))
    assert not all(map(np.array_equal, memory(first), memory(second)))
    for target, source in zip(memory(second), memory(first), strict=True):
        np.copyto(target, source)
    action = 0 if form == "sequential" else dict.fromkeys("ab", 0)
    for _ in range(8):
        assert_same(copy.deepcopy(second.step(action)), first.step(action))


def test_a_plain_wrapper_and_its_environment_play_the_same_episode():
    class GymStyle(mw.Wrapper):
        def step(self, action):
            return self.env.step(action)

    assert_same(history(GymStyle(mw.wrap(Fixed())), 9), history(mw.wrap(Fixed()), 9))
