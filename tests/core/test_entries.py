"""Agents that enter late: reward from before their entry, and lives of a single step."""

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.utils import parallel_to_aec

import marl_wrappers as mw
from tests.support.playing import assert_same, episode, history, returns
from tests.support.scripted import FORMS, ScriptedParallel

LIVES = {"a": (0, 6, False), "b": (3, 6, False)}


def pays_early(base):
    class PaysEarly(base):
        def advance(self, actions):
            rewards, *flags = super().advance(actions)
            if self.time == 1:
                rewards["b"] = 100
                self.returns["b"] += 100
            return rewards, *flags

    return PaysEarly


class Relay(mw.SequentialAdapter):
    def __init__(self, enters):
        both = dict.fromkeys("ab", spaces.Box(-1, 1, (1,)))
        super().__init__(both, both)
        self.enters = enters

    def reset(self, seed, options):
        self.turns = iter([mw.Turn("a", {"b": 2}), mw.Turn(self.enters, {"b": 4}), mw.Turn(None)])
        return mw.Turn("a", {"b": 1}, entries=["a"])

    def step(self, action):
        action *= 100
        return next(self.turns)

    def observe(self, agent):
        return [0], None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", [*FORMS, "converted"])
def test_reward_before_an_entry_is_kept_once(form):
    raw = pays_early(FORMS.get(form, ScriptedParallel))(lives=LIVES, masks=None)
    assert returns(mw.wrap(parallel_to_aec(raw) if form == "converted" else raw)) == raw.returns
    assert raw.returns["b"] > 90


def test_an_adapters_early_reward_is_kept_unless_the_agent_never_comes():
    assert returns(mw.wrap(Relay("b"))) == {"a": 0, "b": 7}
    with pytest.raises(mw.BackendError, match=r"paid 7\.0 to 'b'"):
        returns(mw.wrap(Relay("a")))
    assert returns(mw.wrap(Relay("a"), keep_all_agents=True)) == {"a": 0, "b": 7}
    assert returns(mw.wrap(Relay("a"), keep_all_agents=False)) == {"a": 0, "b": 0}


def test_a_backend_that_writes_into_its_action_spoils_no_wrapper():
    env = mw.AppendPreviousAction(mw.wrap(Relay("b")))
    env.reset()
    assert env.step(np.float32([0.5])).observation.observation.tolist() == [0, 0.5]


def test_an_agent_born_as_a_time_limit_falls_survives_the_round_trip():
    class Unpaid(ScriptedParallel):
        def advance(self, actions):
            rewards, *flags = super().advance(actions)
            return dict.fromkeys(rewards, 0), *flags

    def make():
        return mw.TimeLimit(mw.wrap(Unpaid(lives=LIVES)), 3)

    expected = history(make(), 3)
    assert (expected[-1].observation["b"].terminal, expected[-1].discount["b"]) == (True, 1)
    assert_same(history(mw.wrap(mw.to_pettingzoo(make())), 3), expected)


def test_a_backend_that_always_reports_every_agent_gives_no_life_to_the_absent():
    class Everyone(ScriptedParallel):
        def step(self, actions):
            seen, rewards, terminations, _, infos = super().step(actions)
            truncations = dict.fromkeys("ab", self.time == 2)
            return {"b": seen["a"], **seen}, rewards, terminations, truncations, infos

    *_, (last, _) = episode(mw.wrap(Everyone(lives=LIVES)))
    assert last.discount == {"a": 1, "b": 0}


def test_a_backend_that_flags_the_unborn_as_terminated_keeps_their_reward():
    class Flags(pays_early(ScriptedParallel)):
        def step(self, actions):
            seen, rewards, terminations, *rest = super().step(actions)
            if self.time == 2:
                seen["b"], terminations["b"] = seen["a"], True
            return seen, rewards, terminations, *rest

    raw = Flags(lives=LIVES)
    assert returns(mw.wrap(raw)) == raw.returns


def test_an_exit_at_the_reset_gets_its_closing_turn_after_the_first_move():
    class Forfeit(Relay):
        def reset(self, seed, options):
            self.turns = iter([mw.Turn("a"), mw.Turn("a", None), mw.Turn(None)])
            return mw.Turn("a", exits=[mw.Exit("b", [0])])

    env = mw.wrap(Forfeit(None))
    assert "".join(env.current_agent for _ in episode(env)) == "abaaa"
