"""What a vector hands out is the caller's own, and a refused action moves no row."""

import copy
import weakref

import numpy as np
import optree
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from marl_wrappers.core.environment import stack_of
from tests.support.playing import assert_same, history, random_action
from tests.support.scripted import FORMS, Fixed


class ReadsItsBlock(mw.ActionWrapper):
    """Plays the first legal action, unless what it is shown has been spoilt."""

    def transform(self, action, block):
        assert all(leaf.all() for leaf in optree.tree_leaves(block.observation["vector"]))
        assert (block.discount[~block.terminal] == 1).all()
        return block.legal_actions.argmax(-1)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("masks", ["info", None])
@pytest.mark.parametrize("wrapper", [mw.Wrapper, mw.AppendAgentId, ReadsItsBlock])
@pytest.mark.sweep_except(
    lambda form, workers, masks, wrapper: (
        not workers or (form, masks, wrapper) == ("parallel", "info", ReadsItsBlock)
    )
)
def test_the_caller_may_write_into_every_array(form, workers, masks, wrapper):
    def make(workers):
        options = {"nested": True, "masks": masks, "with_state": True}
        return wrapper(mw.make_vector(FORMS[form], 3, workers, **options))

    rng = np.random.default_rng(0)
    with make(workers) as vector:
        timestep = vector.reset(seed=0)
        for expected in history(make(0), 25):
            assert_same(timestep, expected)
            action = random_action(vector, copy.deepcopy(timestep), rng)
            agent = vector.current_agent if form == "sequential" else None
            for array in optree.tree_leaves((timestep, vector.extras, agent)):
                array[...] = array == 0
            timestep = vector.step(action)


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 2, "restart": True}])
def test_an_action_that_a_rows_wrapper_refuses_moves_no_row(workers):
    class Timed(Fixed):
        def observe(self, agent):
            return [self.time / 10, 0]

    def make():
        unequal = Timed(action_space=[spaces.Discrete(2), spaces.Discrete(5)])
        return mw.PadActions(
            mw.wrap(unequal, check_actions=False), {"all": unequal.possible_agents}
        )

    with mw.make_vector(make, 3, **workers) as vector:
        vector.reset()
        with pytest.raises(mw.IllegalActionError, match=r"row 2: The action 4 of agent 'agent_0'"):
            vector.step({"all": [[0, 4], [0, 4], [4, 4]]})
        timestep = vector.step({"all": [[0, 4]] * 3})
    assert (timestep.observation["all"].observation[..., 0] == np.float32(0.1)).all()


@pytest.mark.parametrize("wrapper", [mw.RescaleAction, mw.ClipAction])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.sweep_except(lambda wrapper, workers: not workers or wrapper is mw.ClipAction)
def test_bounds_that_padding_has_joined_are_known_around_a_vector(wrapper, workers):
    def make():
        return mw.PadActions(mw.wrap(Fixed(action_space=[spaces.Box(-1, 1), spaces.Box(-10, 10)])))

    with mw.make_vector(make, 2, workers) as vector, pytest.raises(ValueError, match="own bounds"):
        wrapper(mw.ClipReward(vector))


def test_a_vector_that_is_dropped_ends_its_workers_at_once():
    vector = mw.make_vector(Fixed, 1, 1)
    vector.reset()
    pool = weakref.ref(stack_of(vector).inner.inner)
    del vector
    assert pool() is None
