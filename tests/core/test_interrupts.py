"""Ctrl-C at each line in turn. It arrives, and then all is either right or asks for a reset."""

import functools
import itertools
import signal

import numpy as np
import pytest

import marl_wrappers as mw
from tests.support.interrupts import interrupted_at
from tests.support.playing import assert_same, play
from tests.support.scripted import FORMS, Fixed


def wrapped(env):
    return mw.TimeLimit(mw.FrameStack(mw.AppendPreviousAction(mw.PadActions(env)), 2), 4)


MAKERS = {
    "single": lambda game: wrapped(mw.make(game)),
    "vector": lambda game: wrapped(mw.make_vector(game, 2)),
    "rows": lambda game: mw.make_vector(lambda: wrapped(mw.make(game)), 2),
}


@pytest.mark.parametrize("game", [FORMS["sequential"], Fixed])
@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize("call", ["reset", "step", "send", "recv"])
@pytest.mark.sweep_except(
    lambda game, maker, call: (
        game is Fixed if maker == "single" else game is not Fixed and call == "step"
    )
)
def test_an_environment_is_right_or_asks_for_a_reset(game, maker, call):
    expected, actions = zip(*play(MAKERS[maker](game), 3), strict=True)
    env = MAKERS[maker](game)
    calls = [
        ("reset", lambda: env.reset(seed=0), expected[0]),
        ("step", lambda: env.step(actions[1]), expected[1]),
        ("send", lambda: env.send(actions[2]), None),
        ("recv", env.recv, expected[2]),
        ("last", lambda: env.step(actions[3]), expected[3]),
    ]
    resets = 0
    for line in itertools.count(0, 1 if maker == "single" else 3):
        for name, function, timestep in calls:
            if name == call and not interrupted_at(line, function):
                assert line > 10
                assert resets or call == "reset"
                return
            try:
                assert_same(function(), timestep)
            except RuntimeError as error:
                assert name == call
                assert "reset()" in str(error)
                resets += 1
                break


def test_statistics_take_in_a_step_whole_or_not_at_all():
    env = mw.StandardizeObservation(mw.wrap(Fixed()))
    empty, actions = env.state_dict(), {"agent_0": 0, "agent_1": 0}
    env.reset(seed=0)
    states = [env.state_dict()]
    env.step(actions)
    states.append(env.state_dict())
    for line in itertools.count():
        env.load_state_dict(empty)
        env.reset(seed=0)
        if not interrupted_at(line, functools.partial(env.step, actions)):
            break
        count = env.state_dict()["v1/observation.0/group:agent/count"]
        assert_same(env.state_dict(), states[int(count == 4)])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sweep_except(lambda form: form == "parallel")
def test_an_export_is_right_or_asks_for_a_reset(form):
    export = mw.to_gymnasium(mw.make(FORMS[form], masks=None), "red_0")
    export.reset(seed=0)
    expected = export.step(0)
    for line in itertools.count():
        export.reset(seed=0)
        if not interrupted_at(line, functools.partial(export.step, 0)):
            break
        try:
            assert_same(export.step(0), expected)
        except Exception as error:
            assert "Call reset()" in str(error)


@pytest.mark.parametrize("wrapper", [mw.Wrapper, mw.ClipReward])
def test_no_real_signal_is_swallowed_in_a_vectors_step(wrapper):
    """NumPy swallows one that comes while it looks at a member of an enum."""
    vector = mw.make_vector(lambda: wrapper(mw.wrap(Short())), 2)
    actions, rng = {"agent": np.zeros((2, 2), int)}, np.random.default_rng(0)
    fired = []

    def interrupt(*_):
        fired.append(True)
        raise KeyboardInterrupt

    alarm = signal.signal(signal.SIGALRM, interrupt)
    pending = signal.setitimer(signal.ITIMER_REAL, 0)
    try:
        for delay in rng.uniform(1e-4, 1e-3, 500):
            vector.reset()
            fired.clear()
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                while not fired:
                    vector.step(actions)
    finally:
        signal.signal(signal.SIGALRM, alarm)
        signal.setitimer(signal.ITIMER_REAL, *pending)


class Short(Fixed):
    def __init__(self):
        super().__init__(length=1)

    def observe(self, agent):
        return np.zeros(2, np.float32)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self._report()
