"""Ctrl-C in a vector with workers."""

import itertools
import os
import signal
import socket
from functools import partial

import numpy as np
import psutil
import pytest

import marl_wrappers as mw
from marl_wrappers.vector.channel import Channel
from tests.support.interrupts import interrupted_at
from tests.support.playing import assert_same, history, random_action
from tests.support.scripted import Fixed, ScriptedAEC, ScriptedParallel

FACTORIES = {
    "parallel": ScriptedParallel,
    "padded turns": lambda: mw.PadActions(mw.PadObservations(mw.wrap(ScriptedAEC(unequal=True)))),
}


def standardized():
    return mw.StandardizeReward(mw.wrap(ScriptedParallel()))


def send_and_recv(vector, action):
    vector.send(action)
    return vector.recv()


def step_or_refusal(vector, action):
    """The timestep, or None if the vector says to reset it."""
    try:
        return vector.step(action)
    except RuntimeError as error:
        if "Call recv()" in str(error):
            return vector.recv()
        assert "Call reset()" in str(error)
        return None


@pytest.mark.parametrize("call", [mw.Environment.step, send_and_recv])
@pytest.mark.parametrize(
    ("name", "restart"), [("parallel", False), ("parallel", True), ("padded turns", False)]
)
@pytest.mark.sweep_except(lambda restart, call: restart and call is send_and_recv)
def test_an_interrupt_at_any_line_leaves_no_wrong_row(name, restart, call):
    expected = history(mw.make_vector(FACTORIES[name], 2), 1)
    with mw.make_vector(FACTORIES[name], 2, 2, timeout=20, restart=restart) as vector:
        action = random_action(vector, expected[0], np.random.default_rng(0))
        refusals = 0
        for line in itertools.count():
            assert_same(vector.reset(seed=0), expected[0])
            if not interrupted_at(line, partial(call, vector, action)):
                break
            timestep = step_or_refusal(vector, action)
            if timestep is None:
                refusals += 1
            else:
                assert_same(timestep, expected[1])
        assert refusals > 50


@pytest.mark.sweep
def test_statistics_can_be_saved_after_an_interrupt_at_any_line():
    with mw.make_vector(standardized, 2, 2, timeout=20) as vector:
        history(vector, 3)
        vector.freeze()
        state = vector.state_dict()
        action = random_action(vector, vector.reset(seed=0), np.random.default_rng(0))
        for line in itertools.count():
            vector.reset(seed=0)
            if not interrupted_at(line, partial(send_and_recv, vector, action)):
                break
            assert_same(vector.state_dict(), state)
        assert line > 50


@pytest.mark.sweep
def test_an_interrupted_question_does_not_lose_the_step_under_way():
    with mw.make_vector(standardized, 2, 2, timeout=20) as vector:
        vector.freeze()
        first, second = history(vector, 1)
        action = random_action(vector, first, np.random.default_rng(0))
        for line in itertools.count():
            vector.reset(seed=0)
            vector.send(action)
            interrupted = interrupted_at(line, vector.state_dict)
            assert_same(vector.recv(), second)
            if not interrupted:
                break
        assert line > 50


def test_a_channel_tears_no_message_in_either_direction():
    large = np.random.default_rng(0).bytes(600_000)
    near, far = map(Channel, socket.socketpair())

    def move_all():
        while near.transfer(0) | far.transfer(0):
            pass

    def exchange():
        near.send(large)
        far.send(large)
        move_all()

    for line in itertools.count():
        interrupted = interrupted_at(line, exchange)
        near.send("end")
        far.send("end")
        move_all()
        for channel in (near, far):
            assert list(iter(channel.receive, "end")) in ([], [large])
        if not interrupted:
            break
    assert line > 50
    near.close()
    far.close()


def test_a_large_request_and_an_unread_large_answer_pass_each_other():
    class Large(Fixed):
        def render(self):
            os.kill(os.getppid(), signal.SIGUSR1)
            return np.ones(4_000_000, np.uint8)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with mw.make_vector(Large, 1, 1, timeout=20) as vector:
            expected = vector.reset(seed=0)
            with pytest.raises(KeyboardInterrupt):
                vector.render()
            assert_same(vector.reset(seed=0), expected)
            with pytest.raises(KeyboardInterrupt):
                vector.render()
            assert vector.reset(options={"map": bytes(4_000_000)}).first().all()
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.filterwarnings("ignore:Restarting")
@pytest.mark.parametrize("fatal_call", ["unpickle", "build", "reset"])
@pytest.mark.sweep_except(lambda fatal_call: fatal_call == "build")
def test_an_interrupt_inside_a_replacement(fatal_call, tmp_path):
    armed = tmp_path / "armed"

    def interrupt_once(call):
        if call == fatal_call and armed.exists():
            armed.unlink()
            os.kill(os.getppid(), signal.SIGUSR1)

    class Interrupting(ScriptedParallel):
        def __reduce__(self):
            return interrupt_once, ("unpickle",)

        def begin(self, seed, options):
            interrupt_once("reset")
            super().begin(seed, options)

    def factory(cargo=Interrupting()):  # noqa: B008
        interrupt_once("build")
        return Interrupting()

    others = set(psutil.Process().children())
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with mw.make_vector(factory, 2, 1, timeout=20, restart=True) as vector:
            expected = history(vector, 5)
            (worker,) = set(psutil.Process().children()) - others
            worker.kill()
            armed.touch()
            with pytest.raises(KeyboardInterrupt):
                vector.step(random_action(vector, expected[-1], np.random.default_rng(0)))
            assert_same(history(vector, 5), expected)
            assert len(set(psutil.Process().children()) - others) == 1
    finally:
        signal.signal(signal.SIGUSR1, before)
