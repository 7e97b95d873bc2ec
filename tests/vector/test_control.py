"""A factory for each row, `call` and `set_attr`."""

import itertools
import os
import signal
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest

import marl_wrappers as mw
from tests.support.batched import BatchedParallel
from tests.support.interrupts import interrupted_at
from tests.support.playing import assert_same, history
from tests.support.rows import assert_rows_match
from tests.support.scripted import FORMS, Fixed

ZEROS = {"agent": np.zeros((4, 2), int)}
everywhere = pytest.mark.parametrize("options", [{}, {"num_workers": 2, "restart": True}])


class Level(Fixed):
    def __init__(self, level=0):
        super().__init__()
        self.level, self.pid = level, os.getpid()

    def reset(self, seed=None, options=None):
        self.level_at_reset = self.level
        return super().reset(seed, options)

    def reward(self, agent):
        return self.level_at_reset

    def raise_level(self, by, times=1):
        self.level += by * times
        return self.level

    def signal(self, number):
        os.kill(os.getpid(), number)

    @property
    def checked(self):
        return self.level

    @checked.setter
    def checked(self, level):
        self.level = int(level)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.sweep_except(lambda form, workers: not workers or form == "parallel")
def test_each_row_is_what_its_factory_gives(form, workers):
    game = FORMS[form]
    factories = [game, partial(game, None), lambda: mw.TimeLimit(mw.wrap(game()), 3), game]
    with mw.make_vector(factories, num_workers=workers) as vector:
        assert_rows_match(vector, list(map(mw.make, factories)), 40)


def test_a_list_takes_ids_and_options_and_refuses_what_differs():
    games = ["openspiel:goofspiel(points_order=descending)", "openspiel:goofspiel"]
    singles = [mw.make(game, num_cards=3) for game in games]
    assert_rows_match(mw.make_vector(tuple(games), 2, num_cards=3), singles, 9)
    made = []

    def level():
        made.append(FORMS["parallel"]())
        return made[-1]

    for factories, count, message in [
        ([level, level, Fixed], None, "Row 2 differs.*agents"),
        ([level, lambda: mw.make(level, check_actions=False)], None, "Row 1.*check_actions"),
        ([level, lambda: mw.make_vector(level, 2)], None, "single environment"),
        ([level], 64, "num_envs is 64.*has 1"),
        ([], None, "empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            mw.make_vector(factories, count or len(factories))
    assert {each.closes for each in made} == {1}


@everywhere
def test_call_and_set_attr_reach_the_chosen_rows(options):
    factories = [partial(Level, level) for level in range(3)] + [
        lambda: mw.ClipReward(mw.make(Level))
    ]
    with mw.FrameStack(mw.make_vector(factories, **options), 2) as vector:
        assert vector.call("level") == [0, 1, 2, 0]
        assert vector.call("raise_level", 2, rows=np.array([2, 0]), kwargs={"times": 5}) == [12, 10]
        vector.set_attr("level", 0.5, rows=[3])
        assert vector.call("level", rows=[]) == []
        vector.reset()
        assert vector.step(ZEROS).reward["agent"][:, 0].tolist() == [10, 1, 12, 0.5]
        vector.set_attr("reward", lambda agent: 0.25)
        vector.send(ZEROS)
        with pytest.raises(RuntimeError, match="recv"):
            vector.call("level")
        assert (vector.recv().reward["agent"] == 0.25).all()
        for rows in ([4], [-1], [0, 0], 1, [True], [0.5]):
            with pytest.raises(ValueError, match="rows must be"):
                vector.set_attr("level", 1, rows)
    with pytest.raises(RuntimeError, match="closed"):
        vector.call("level")


@everywhere
def test_a_missing_name_or_a_failing_call_names_the_row_and_the_vector_goes_on(options, recwarn):
    with mw.make_vector([Level, Level, Fixed, Level], **options) as vector:
        expected = history(vector, 1)
        vector.reset(seed=0)
        for attempt in (
            partial(vector.set_attr, "level", 1),
            partial(vector.call, "raise_level", 1),
        ):
            with pytest.raises(AttributeError, match=r"row 2 has no attribute '\w*level'"):
                attempt()
        with pytest.raises((TypeError, mw.WorkerError), match=r"(?s)not callable.*row 3"):
            vector.call("level", 1, rows=[3])
        assert vector.call("level", rows=[0, 1, 3]) == [0, 0, 0]
        assert_same(vector.step(ZEROS), expected[1])
    assert not recwarn


def test_the_outermost_of_the_backends_wrappers_that_has_the_name_gets_it():
    vector = mw.make_vector("gymnasium:CartPole-v1", 2)
    vector.set_attr("gravity", 50.0, rows=[1])
    vector.set_attr("_max_episode_steps", 2)
    raw = gymnasium.make("CartPole-v1")
    raw.unwrapped.gravity = 50.0
    raw.reset(seed=3)
    vector.reset(seed=[3, 3])
    for _ in range(2):
        timestep, expected = vector.step({"agent": [[0], [0]]}), raw.step(0)[0]
    normal, heavy = timestep.observation["agent"].observation[:, 0]
    assert (heavy == expected).all() and (normal != expected).any() and timestep.last().all()

    for form in FORMS:
        env = mw.make("pettingzoo:mpe/simple_spread-v4", env_type=form)
        env.set_attr("max_cycles", 2)
        assert env.call("max_cycles") == env.environment.unwrapped.max_cycles == 2
    with pytest.raises(ValueError, match="no rows"):
        env.call("max_cycles", rows=[0])
    assert mw.make_vector("openspiel:kuhn_poker", 2).call("num_players") == [2, 2]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batched_simulator_is_called_once_and_refuses_rows(workers):
    class Counting(BatchedParallel):
        calls = 0

        def count(self):
            self.calls += 1
            return self.calls

    with mw.ClipReward(mw.make_vector(Counting, 4, workers)) as vector:
        vector.set_attr("calls", 5)
        assert vector.call("count") == [6] * 4
        for attempt in (partial(vector.call, "count"), partial(vector.set_attr, "calls", 0)):
            with pytest.raises(ValueError, match="batched simulator"):
                attempt(rows=[0])


@pytest.mark.filterwarnings("ignore:Restarting")
def test_what_was_set_is_set_again_after_a_restart():
    with mw.make_vector(
        [partial(Level, n) for n in range(4)], num_workers=2, restart=True
    ) as vector:
        vector.reset()
        vector.set_attr("level", 7, rows=[0, 2])
        vector.set_attr("checked", 8, rows=[1, 2])
        levels = [9]
        vector.set_attr("received", levels, rows=[3])
        levels.append("later")
        with pytest.raises(mw.WorkerError, match="invalid literal"):
            vector.set_attr("checked", "high")
        with pytest.raises(ValueError, match="cannot be sent"):
            vector.set_attr("level", threading.Lock())
        for pid in set(vector.call("pid")):
            os.kill(pid, signal.SIGKILL)
        assert vector.step(ZEROS).last().all()
        assert vector.call("level_at_reset") == [7, 8, 8, 3]
        assert vector.call("received", rows=[3]) == [[9]]
        os.kill(vector.call("pid")[0], signal.SIGKILL)
        vector.set_attr("level", 1, rows=[1])
        assert vector.call("level") == [7, 1, 8, 3]


def test_a_call_has_the_deadline():
    with (
        mw.make_vector(Level, 1, 1, timeout=2) as vector,
        pytest.raises(mw.WorkerError, match="stuck"),
    ):
        vector.call("signal", signal.SIGSTOP)


@everywhere
@pytest.mark.sweep_except(lambda options: not options)
def test_an_interrupt_at_any_line_of_a_call_mixes_up_no_answer(options):
    with mw.make_vector(Level, 4, **options) as vector:
        expected = history(vector, 1)
        for line in itertools.count(0, 5):
            vector.reset(seed=0)
            if not interrupted_at(line, partial(vector.set_attr, "length", 9 + line)):
                break
            assert vector.call("level") == [0] * 4
            try:
                assert_same(vector.step(ZEROS), expected[1])
            except RuntimeError as error:
                assert "Call reset()" in str(error)
        assert vector.call("length") == [9 + line] * 4
        assert line > 100
