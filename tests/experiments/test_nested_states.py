"""A state comes back as it was. Only one that needs a pickle gets one."""

import collections
import enum
import sys

import numpy as np
import pytest

from marl_wrappers.experiments import load_run
from tests.experiments.games import Keeper, Moment
from tests.experiments.reading import rows

STATES = []


class Holder:
    def __init__(self):
        self.state = None

    def select_action(self, agent, observation):
        return 0

    def state_dict(self):
        return STATES[-1]

    def load_state_dict(self, state):
        self.state = state


@pytest.fixture
def save(run):
    """Gives the folder of a run whose executor has this state."""

    def play(state):
        STATES.append(state)
        return run(executor=f"{__name__}:Holder", episodes=1)

    yield play
    STATES.clear()


@pytest.mark.parametrize(
    "state",
    [
        {"loss": float("nan"), "best": -float("inf"), "zero": -0.0, "large": 2**200, "rate": 0.1},
        {1: "a", "1": "b", (1, None): "\ud83d\ude00", b"\xff\0": [], 2.5: {}},
        [np.float16(1), np.bool_(True), np.str_("a"), np.datetime64("2020"), np.array(3, ">i2")],
        [np.zeros((0, 3)), np.arange(12).reshape(3, 4)[::2, ::-1], np.array(["a", "bcd"])],
        [np.ones(2, [("a", "f4"), ("b", "i1", 3)]), np.arange(6).reshape(2, 3).T],
        [["same", 0], ("array", [0, [1], "C"])],
        {
            key: value
            for key, value in Keeper(0).state.items()
            if key not in ("generators", "legacy")
        },
        5,
    ],
    ids=range(8),
)
def test_a_nest_is_stored_without_pickle(run, save, state):
    folder = save(state)
    assert repr(load_run(folder, trust=True)[1].state) == repr(state)
    assert len(rows(run(executor=f"{__name__}:Holder", episodes=2, resume=True))) == 2


def test_what_was_one_object_is_one_again_and_can_be_changed(save):
    weights = np.zeros(2)
    state = load_run(save([weights, {"tied": weights}, np.zeros(2)]), trust=True)[1].state
    state[0] += 1
    assert (state[1]["tied"].tolist(), state[2].tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize("bits", ["MT19937", "PCG64", "Philox", "SFC64"])
def test_a_generator_goes_on_where_it_was(save, bits):
    rng = np.random.Generator(getattr(np.random, bits)(3))
    rng.integers(9, dtype=np.uint32)
    rng.spawn(2)
    loaded = load_run(save([rng]), trust=True)[1].state[0]
    assert loaded.integers(999, size=5).tolist() == rng.integers(999, size=5).tolist()
    assert loaded.spawn(1)[0].random() == rng.spawn(1)[0].random()


class Color(enum.IntEnum):
    RED = 1


def cycle():
    state = []
    state.append(state)
    return state


@pytest.mark.parametrize(
    "state",
    [
        [Color.RED],
        collections.Counter("aab"),
        {"a": np.array([{}])},
        {"a": np.ma.masked_equal([1, 2], 1)},
        cycle(),
    ],
    ids=range(5),
)
def test_any_other_state_is_pickled(run, save, state):
    folder = save(state)
    assert repr(load_run(folder, trust=True)[1].state) == repr(state)
    with pytest.raises(ValueError, match="a pickle that imports"):
        run(executor=f"{__name__}:Holder", resume=True)


class Table(dict):
    def select_action(self, agent, observation):
        self[len(self)] = agent
        return 0


def table():
    return Table()


def test_an_executor_that_is_more_than_its_attributes_is_pickled(run):
    folder = run(executor=f"{__name__}:table", episodes=1)
    assert len(load_run(folder, trust=True)[1]) == 2 * 3


def test_the_module_of_a_named_tuple_is_not_imported_for_it(run, save, monkeypatch):
    folder = save(Moment(1, 2))
    settings = {"env": "gymnasium:CartPole-v1", "executor": f"{__name__}:Holder", "episodes": 1}
    run("cart", **settings)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="Import that module"):
        patch.delitem(sys.modules, Moment.__module__)
        run("cart", resume=True, **settings)
    assert type(load_run(folder, trust=True)[1].state) is Moment
