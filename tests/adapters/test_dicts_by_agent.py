"""RLlib's convention without its class. tests/beside has the real one."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from marl_wrappers.testing import check_environment
from tests.support.playing import episode, returns
from tests.support.replays import replay_rllib

pytestmark = pytest.mark.filterwarnings("error")
AGENTS = ["a", "b", "c"]
SEEN = spaces.Box(0, 99, (1,))


class Rounds(gymnasium.Env):
    """`rounds` says who is observed on each step. Everyone is paid on every step."""

    def __init__(self, rounds=("abc", "abc", "abc"), ending="terminated"):
        self.rounds, self.ending = rounds, ending
        self.declare()

    def declare(self):
        self.agents = list(AGENTS)
        self.observation_spaces = dict.fromkeys(AGENTS, SEEN)
        self.action_spaces = dict.fromkeys(AGENTS, spaces.Discrete(3))

    def observe(self, agents):
        return {agent: np.float32([10 * self.time + AGENTS.index(agent)]) for agent in agents}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(self.rounds[0]), {}

    def step(self, actions):
        assert list(actions) == list(self.rounds[self.time])
        self.time += 1
        over = self.time == len(self.rounds)
        rewards = {agent: self.time + sum(actions.values()) for agent in AGENTS}
        flags = ({"__all__": over and self.ending == end} for end in ("terminated", "truncated"))
        seen = self.observe(AGENTS if over else self.rounds[self.time])
        return seen, rewards, *flags, {"__common__": {}, "a": {"time": self.time}}


class WithDictSpaces(Rounds):
    def declare(self):
        self.possible_agents = list(AGENTS)
        self.observation_space = spaces.Dict(dict.fromkeys(AGENTS, SEEN))
        self.action_space = spaces.Dict(dict.fromkeys(AGENTS, spaces.Discrete(3)))


class WithMethods(Rounds):
    def declare(self):
        self.agents, self._agent_ids = [], set(AGENTS)

    def get_observation_space(self, agent):
        return SEEN

    def get_action_space(self, agent):
        return spaces.Discrete(3)


class WithOneSpace(Rounds):
    def declare(self):
        self.possible_agents = list(AGENTS)
        self.observation_space, self.action_space = SEEN, spaces.Discrete(3)


class Wrapped(gymnasium.Wrapper):
    def __init__(self, *arguments):
        super().__init__(WithDictSpaces(*arguments))


@pytest.mark.parametrize("game", [Rounds, WithDictSpaces, WithMethods, WithOneSpace, Wrapped])
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
@pytest.mark.parametrize(
    ("rounds", "form"), [(["abc"] * 3, "parallel"), (["b", "ac", "a", "a", "abc"], "sequential")]
)
@pytest.mark.sweep_except(lambda game, ending: ending == "truncated" or game is Rounds)
def test_each_agent_in_the_right_form(game, ending, rounds, form):
    env = mw.wrap(game(rounds, ending))
    assert (env.env_type, env.possible_agents) == (form, AGENTS)
    replay_rllib(env, game(rounds, ending))
    assert env.infos == {"a": {"time": len(rounds)}}
    assert check_environment(lambda: game(rounds, ending), max_steps=20).passed


def test_an_agent_that_waits_in_the_parallel_form_names_the_option():
    rounds = ["abc", "b", "ac"]
    with pytest.raises(mw.BackendError, match=r"'a' is in play.*env_type=\"sequential\""):
        returns(mw.wrap(Rounds(rounds)))
    replay_rllib(mw.wrap(Rounds(rounds), env_type="sequential"), Rounds(rounds))
    with pytest.raises(ValueError, match="no parallel form"):
        mw.wrap(Rounds(["a"]), env_type="parallel")


def test_steps_on_which_all_wait_and_a_game_that_never_goes_on():
    env = mw.wrap(Rounds(["a", "", "", "b"]))
    env.reset()
    assert (env.step(0).reward, env.current_agent) == (1 + 2 + 3, "b")
    env = mw.wrap(Rounds(["a"] + [""] * 20_000))
    env.reset()
    with pytest.raises(mw.BackendError, match="observed no agent"):
        env.step(0)


def test_the_options_count_the_backends_steps_and_keep_what_a_waiting_agent_saw():
    env = mw.wrap(Rounds(["ab", "c", "a"]), with_state="observations", backend_time_limit=3)
    steps = [(env.extras["state"].tolist(), timestep.discount) for timestep, _ in episode(env)]
    states = [[0, 1, 0]] * 2 + [[0, 1, 12], [20, 1, 12]] + [[30, 31, 32]] * 3
    assert steps == [(state, 1) for state in states]


@pytest.mark.parametrize("form", ["parallel", "sequential"])
def test_a_finished_agent_stays_finished_and_its_own_flag_comes_first(form):
    class Leaving(Rounds):
        def step(self, actions):
            assert ("a" in actions) == (self.time == 0)
            seen, _, terminated, truncated, _ = super().step(dict.fromkeys(AGENTS, 0))
            own = {"b": self.time == 3}
            return seen, {}, terminated | {"a": self.time == 1}, truncated | own, {}

    env = mw.wrap(Leaving(), env_type=form)
    timesteps = [timestep for timestep, _ in episode(env)]
    if form == "parallel":
        assert timesteps[-1].discount == {"a": 0, "b": 1, "c": 0}
    else:
        assert [each.discount for each in timesteps if each.observation.terminal] == [0, 1, 0]


def test_dict_spaces_alone_are_one_agent():
    class Undeclared(WithDictSpaces):
        def declare(self):
            super().declare()
            del self.possible_agents

    class Central(WithDictSpaces):
        def step(self, actions):
            return super().step(actions)[0], 2, self.time == 3, False, {}

    class UndeclaredCentral(Central, Undeclared):
        pass

    assert returns(mw.wrap(UndeclaredCentral())) == {"agent_0": 6}
    assert returns(mw.wrap(Central(), multi_agent=False)) == {"agent_0": 6}
    assert returns(mw.wrap(Central())) == dict.fromkeys(AGENTS, 6)
    for rounds in (["abc"], ["a", "b"]):
        with pytest.raises(mw.BackendError, match=r"as in RLlib.*multi_agent=True"):
            returns(mw.wrap(Undeclared(rounds)))
        replay_rllib(mw.wrap(Undeclared(rounds), multi_agent=True), Undeclared(rounds))


def test_one_space_for_all_needs_the_option_unless_possible_agents_are_declared():
    class Shared(WithOneSpace):
        def declare(self):
            super().declare()
            self.agents = vars(self).pop("possible_agents")

    with pytest.raises(mw.BackendError, match=r"as in RLlib.*multi_agent=True"):
        mw.wrap(Shared()).reset()
    replay_rllib(mw.wrap(Shared(), multi_agent=True), Shared())
    central = WithOneSpace()
    central.observe = lambda agents: np.float32([4])
    assert mw.wrap(central).possible_agents == ["agent_0"]


def test_a_game_that_lists_only_its_movers_as_agents():
    class Movers(WithDictSpaces):
        agents = property(lambda self: list(self.rounds[self.time % len(self.rounds)]))

    rounds = ["a", "b", "c", "a"]
    with pytest.raises(mw.BackendError, match='env_type="sequential"'):
        returns(mw.wrap(Movers(rounds)))
    replay_rllib(mw.wrap(Movers(rounds), env_type="sequential"), Movers(rounds))


def test_a_wrapper_that_makes_one_agent_of_many_is_one_agent():
    class Puppeteer(gymnasium.Wrapper):
        def __init__(self):
            super().__init__(WithDictSpaces())
            self.action_space = spaces.Discrete(3)

        def step(self, action):
            seen, _, terminated, *_ = super().step(dict.fromkeys(AGENTS, action))
            return seen, 1, terminated["__all__"], False, {}

    assert returns(mw.wrap(Puppeteer())) == {"agent_0": 3}
