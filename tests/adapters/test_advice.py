"""Each test meets an error about an unknown or unsupported backend, and then does what it says."""

import collections
import importlib.metadata
import re
import types

import dm_env
import gymnasium
import numpy as np
import pettingzoo
import pyspiel
import pytest
from dm_env import specs
from gymnasium import spaces
from open_spiel.python import policy, rl_environment
from open_spiel.python.mfg.algorithms import distribution

import marl_wrappers as mw
from tests.support.playing import episode, history, returns
from tests.support.replays import replay_rllib
from tests.support.scripted import Fixed

SEEN = spaces.Discrete(9)
NAME_THEM = r"as in RLlib.*multi_agent=True and possible_agents=\[\.\.\.\]"


class OlderRLlib(gymnasium.Env):
    """It names its players nowhere, and has one pair of spaces for all."""

    observation_space, action_space = SEEN, spaces.Discrete(3)

    def __init__(self, rounds=("ab", "ab")):
        self.rounds = rounds

    def view(self):
        return self.time

    def observe(self, agents):
        return {agent: self.view() for agent in agents}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(self.rounds[0]), {}

    def step(self, actions):
        assert sorted(actions) == list(self.rounds[self.time])
        self.time += 1
        over = self.time == len(self.rounds)
        rewards = {agent: 1 + np.sum(action) for agent, action in actions.items()}
        seen = self.observe("ab" if over else self.rounds[self.time])
        return seen, rewards, {"__all__": over}, {"__all__": False}, {}


class WithTupleActions(OlderRLlib):
    action_space = spaces.Tuple([spaces.Discrete(3)] * 2)


class WithTuples(WithTupleActions):
    observation_space = spaces.Tuple([SEEN] * 2)

    def view(self):
        return self.time, 0


class WithMasks(OlderRLlib):
    observation_space = spaces.Dict(observation=SEEN, action_mask=spaces.MultiBinary(3))

    def view(self):
        return {"observation": self.time, "action_mask": np.int8([0, 0, 1])}


class WithSpacesByAgent(OlderRLlib):
    observation_space = spaces.Dict(a=SEEN, b=SEEN)


@pytest.mark.parametrize("game", [OlderRLlib, WithTupleActions, WithTuples, WithMasks])
@pytest.mark.parametrize(("rounds", "form"), [(["ab"] * 2, "parallel"), ("aba", "sequential")])
def test_an_older_rllib_game(game, rounds, form):
    with pytest.raises(mw.BackendError, match=NAME_THEM):
        mw.wrap(game(rounds)).reset()
    env = mw.wrap(game(rounds), multi_agent=True, possible_agents=["a", "b"])
    assert env.env_type == form
    if game is OlderRLlib:
        replay_rllib(env, game(rounds))
    elif game is WithMasks:
        assert returns(env) == {agent: 3 * "".join(rounds).count(agent) for agent in "ab"}
    else:
        assert env.action_spaces == dict.fromkeys("ab", game.action_space)
        assert min(returns(env).values()) >= 1


def test_an_older_rllib_game_whose_observations_look_like_one_agents():
    class Lax(WithSpacesByAgent):
        def step(self, action):
            return super().step(dict.fromkeys("ab", 0))

    with pytest.raises(mw.BackendError, match=f"dict of rewards.*{NAME_THEM}"):
        history(mw.wrap(Lax()), 1)
    env = mw.wrap(WithSpacesByAgent(), multi_agent=True, possible_agents=["a", "b"])
    replay_rllib(env, WithSpacesByAgent())


def test_either_option_is_enough_where_it_tells_all():
    replay_rllib(mw.wrap(OlderRLlib(), multi_agent=True), OlderRLlib())
    with pytest.raises(mw.BackendError, match=r"named the agent 'b'.*pass `possible_agents=`"):
        returns(mw.wrap(OlderRLlib("aba"), multi_agent=True))
    replay_rllib(mw.wrap(OlderRLlib("aba"), possible_agents=["a", "b"]), OlderRLlib("aba"))


def test_the_options_reach_a_game_that_is_made_by_id(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Older-v0", OlderRLlib)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    env = mw.make("gymnasium:Older-v0", rounds="aba", multi_agent=True, possible_agents=["a", "b"])
    replay_rllib(env, OlderRLlib("aba"))


def test_a_game_that_lacks_one_agents_space():
    raw = OlderRLlib()
    raw.observation_space, raw.action_space = None, None
    raw.action_spaces = dict.fromkeys("ab", spaces.Discrete(3))
    raw.observation_spaces = {"a": SEEN}
    with pytest.raises(ValueError, match="Set its `observation_spaces`"):
        mw.wrap(raw)
    raw.observation_spaces = dict.fromkeys("ab", SEEN)
    replay_rllib(mw.wrap(raw), OlderRLlib())


def test_one_agent_that_was_taken_for_dicts_by_agent():
    raw = gymnasium.make("CartPole-v1").unwrapped
    raw.agents, raw.get_action_space, raw.get_observation_space = ["cart"], id, id
    with pytest.raises(mw.BackendError, match="pass multi_agent=False"):
        mw.wrap(raw)
    assert returns(mw.wrap(raw, multi_agent=False)) == returns(mw.make("gymnasium:CartPole-v1"))


class Crossings(gymnasium.Env):
    """As sumo-rl's `SumoEnvironment`: its plain spaces are those of the first signal only."""

    sizes = types.MappingProxyType({"north": 2, "south": 4})
    observation_space = property(lambda self: self.observation_spaces("north"))
    action_space = property(lambda self: self.action_spaces("north"))

    def observation_spaces(self, signal):
        return spaces.Box(0, 9, (self.sizes[signal],))

    def action_spaces(self, signal):
        return spaces.Discrete(self.sizes[signal])

    def observe(self):
        return {name: np.full(size, self.time, np.float32) for name, size in self.sizes.items()}

    def reset(self, seed=None, **options):
        self.time = 0
        return self.observe()

    def step(self, actions):
        self.time += 1
        dones = dict.fromkeys(self.sizes, False) | {"__all__": self.time == 3}
        return self.observe(), dict(self.sizes), dones, {"step": self.time}


def test_each_signal_of_sumo_gets_its_own_spaces():
    with pytest.raises(mw.BackendError, match=NAME_THEM):
        mw.make(Crossings).reset()
    env = mw.make(Crossings, multi_agent=True, possible_agents=["north", "south"])
    assert env.action_spaces == {"north": spaces.Discrete(2), "south": spaces.Discrete(4)}
    assert returns(env) == {"north": 6, "south": 12}
    assert env.infos == {"north": {"step": 3}, "south": {"step": 3}}


View = collections.namedtuple("View", ["places", "action_mask"])
MASKS = np.eye(3, 4, 1, dtype=bool)


class Sweepers:
    """As Jumanji's Cleaner: pure functions, an axis of agents and one reward."""

    num_agents = 3

    def reset(self, key):
        return View(np.zeros(3, np.int32), MASKS)

    def step(self, state, actions):
        return View(state.places + actions, MASKS), float(np.sum(actions)), state.places[0] == 1


class SweepersInGym(gymnasium.Env):
    observation_space = spaces.Dict(
        places=spaces.Box(0, 9, (3,), np.int32), action_mask=spaces.Box(0, 1, (3, 4), bool)
    )
    action_space = spaces.MultiDiscrete([4] * 3)
    unwrapped = Sweepers()

    def reset(self, *, seed=None, options=None):
        self.view = self.unwrapped.reset(seed)
        return self.view._asdict(), {}

    def step(self, action):
        self.view, reward, over = self.unwrapped.step(self.view, action)
        return self.view._asdict(), reward, over, False, {}


class SweepersInDmEnv(dm_env.Environment):
    unwrapped = Sweepers()

    def observation_spec(self):
        return {"places": specs.Array((3,), np.int32), "action_mask": specs.Array((3, 4), bool)}

    def action_spec(self):
        return specs.BoundedArray((3,), np.int32, 0, 3)

    def reset(self, seed=None):
        self.view = self.unwrapped.reset(seed)
        return dm_env.restart(self.view)

    def step(self, action):
        self.view, reward, over = self.unwrapped.step(self.view, action)
        return (dm_env.termination if over else dm_env.transition)(reward, self.view)


class SweepersAdapter(mw.ParallelAdapter):
    def __init__(self, game):
        super().__init__(dict.fromkeys("abc", SEEN), dict.fromkeys("abc", spaces.Discrete(4)), game)

    def reset(self, seed, options):
        self.view = self.environment.reset(seed)
        return self.report()

    def step(self, actions):
        self.view, reward, over = self.environment.step(self.view, list(actions.values()))
        return self.report(dict.fromkeys("abc", reward), dict.fromkeys("abc", over))

    def report(self, *outcome):
        seen, masks = (dict(zip("abc", field, strict=True)) for field in self.view)
        return mw.JointStep(seen, *outcome)._replace(legal_actions=masks)


@pytest.mark.parametrize("game", [SweepersInGym, SweepersInDmEnv])
def test_one_agent_stands_for_three_only_on_request(game):
    no_way = "No option splits.*subclass ParallelAdapter"
    with pytest.raises(mw.BackendError, match=f"stand for 3.*multi_agent=False. {no_way}"):
        mw.make(game).reset()
    with pytest.raises(ValueError, match=no_way):
        mw.make(game, multi_agent=True)
    assert returns(mw.make(game, multi_agent=False)) == {"agent_0": 12}
    assert returns(mw.wrap(SweepersAdapter(game.unwrapped))) == dict.fromkeys("abc", 12)


def test_a_reset_that_needs_a_key_needs_an_adapter():
    raw = Sweepers()
    raw.observation_space = raw.action_space = lambda agent: SEEN  # as in gymnax
    with pytest.raises(TypeError, match=r"needs the arguments \['key'\].*subclass ParallelAdapter"):
        mw.wrap(raw)
    assert returns(mw.wrap(SweepersAdapter(raw))) == dict.fromkeys("abc", 12)


def test_an_environment_of_another_kind_that_is_callable_needs_an_adapter():
    class Module(Sweepers):
        def __call__(self, inputs): ...

        def reset(self, key=None):
            return super().reset(key)

    with pytest.raises(TypeError, match="For another kind, subclass ParallelAdapter"):
        mw.wrap(Module())
    assert returns(mw.wrap(SweepersAdapter(Module()))) == dict.fromkeys("abc", 12)


def test_an_adapter_must_declare_each_agent_that_it_names():
    class Stranger(SweepersAdapter):
        def report(self, *outcome):
            return super().report(*outcome)._replace(agents=[*"abc"])

    adapter = Stranger(Sweepers())
    mw.ParallelAdapter.__init__(adapter, {"a": SEEN}, {"a": spaces.Discrete(4)}, Sweepers())
    with pytest.raises(mw.BackendError, match="An adapter of your own must declare spaces"):
        mw.wrap(adapter).reset()
    assert list(mw.wrap(Stranger(Sweepers())).reset().observation) == [*"abc"]


class Pool:
    """As an EnvPool: one row's spaces, and arrays for the rows `env_id` even if there is one."""

    observation_space, action_space = SEEN, spaces.Discrete(2)
    all_env_ids = property(lambda self: np.arange(len(self.times)))

    def __init__(self, num_envs):
        self.num_envs, self.times = num_envs, np.zeros(num_envs, int)

    def async_reset(self): ...

    def reset(self, env_id=None):
        self.times[env_id] = 0
        return self.times[env_id], {}

    def step(self, action, env_id=None):
        self.times[env_id] += 1
        times = self.times[env_id]
        return times, np.ones(len(times)), action == 1, times == 3, {}


class PoolAdapter(mw.BatchedParallelAdapter):
    def __init__(self, pool):
        super().__init__({"agent": pool.observation_space}, {"agent": pool.action_space}, pool)
        count = self.num_envs = len(pool.all_env_ids)
        seen = np.zeros((count, *pool.observation_space.shape), pool.observation_space.dtype)
        self.fields = seen, np.zeros(count), np.zeros(count, bool), np.zeros(count, bool)

    def reset(self, rows, seeds, options):
        self.fields[0][rows], _ = self.environment.reset(np.flatnonzero(rows))

    def step(self, actions, rows):
        result = self.environment.step(actions["agent"][rows], np.flatnonzero(rows))
        for field, values in zip(self.fields, result, strict=False):
            field[rows] = values

    def report(self):
        return mw.BatchedStep({"agent": self.fields[0]}, *self.fields[1:])


@pytest.mark.parametrize("bases", [(gymnasium.vector.VectorEnv, gymnasium.Env), ()])
def test_a_pool_has_no_single_form_and_needs_an_adapter(bases):
    pool = type("AnyForm", (Pool, *bases), {})
    with pytest.raises(TypeError, match=r"even with num_envs=1.*subclass BatchedParallelAdapter"):
        mw.make_vector(lambda: pool(1), 2)
    venv = mw.wrap(PoolAdapter(pool(2)))
    venv.reset()
    lasts = [venv.step({"agent": [[0], [1]]}).last().tolist() for _ in range(3)]
    assert lasts == [[False, True], [False, False], [True, True]]


def test_a_vector_of_gymnasium_is_made_again_from_one_environment():
    batch = gymnasium.make_vec("CartPole-v1", 2, "sync")
    with pytest.raises(TypeError, match=r"Give make_vector\(\) the id or a factory"):
        mw.wrap(batch)
    for one in ("gymnasium:CartPole-v1", lambda: gymnasium.make("CartPole-v1")):
        seen = mw.make_vector(one, 2).reset(seed=[4, 5]).observation["agent"].observation
        assert (seen[:, 0] == batch.reset(seed=[4, 5])[0]).all()


def test_data_of_varying_length_is_padded_by_a_wrapper():
    raw = gymnasium.wrappers.TransformObservation(
        gymnasium.make("FrozenLake-v1"), lambda seen: (seen,), spaces.Sequence(spaces.Discrete(16))
    )
    with pytest.raises(ValueError, match="pad data of varying length into a Box"):
        mw.wrap(raw)
    padded = gymnasium.wrappers.TransformObservation(
        raw, lambda seen: np.pad(seen, (0, 2 - len(seen))), spaces.Box(0, 15, (2,), int)
    )
    assert mw.wrap(padded).reset().observation["agent_0"].observation.tolist() == [0, 0]


def test_a_pettingzoo_game_without_spaces_gets_them():
    raw = Fixed()
    own = raw.observation_space
    raw.observation_space = {}.__getitem__  # as in cogrid
    with pytest.raises(ValueError, match="must cover every possible agent"):
        mw.wrap(raw)
    raw.observation_space = SEEN
    with pytest.raises(ValueError, match="must be methods that take an agent"):
        mw.wrap(raw)
    raw.observation_space = own
    assert returns(mw.wrap(raw)) == returns(mw.wrap(Fixed()))


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("pettingzoo:classic/tictactoe-v2", "classic/tictactoe-v2"),
        ("pettingzoo:tictactoe", "tictactoe"),
        ("gymnasium:Cartpole-v1", "Cartpole-v1"),
        ("open_spiel:kuhn_poker", "open_spiel"),
        ("openspiel:kuhn_pokr", "kuhn_pokr"),
        ("kuhn_poker", "kuhn_poker"),
        ("envpool:CartPole-v1", "envpool:CartPole-v1"),
        ("tests.support.scripted:Fixd", "Fixd"),
    ],
)
def test_the_first_suggestion_for_an_id_plays(name, wrong):
    with pytest.raises(ValueError, match="Did you mean") as caught:
        mw.make(name)
    right = re.search("Did you mean '(.+?)'", str(caught.value))[1]
    *_, (last, _) = episode(mw.make(name.replace(wrong, right)))
    assert last.last()


def test_an_id_of_a_package_and_a_file_of_ones_own(tmp_path, monkeypatch):
    (tmp_path / "own_games.py").write_text(
        "import gymnasium\n"
        "from tests.support.scripted import Fixed\n"
        "gymnasium.register('Own-v0', 'gymnasium.envs.toy_text:FrozenLakeEnv')\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match="write 'gymnasium:package:Own-v0'"):
        mw.make("gymnasium:Own-v0")
    assert mw.make("gymnasium:own_games:Own-v0").reset().first()
    del gymnasium.registry["Own-v0"]
    with pytest.raises(ValueError, match=r"without the \.py"):
        mw.make("own_games.py:Fixed")
    assert mw.make("own_games:Fixed").reset().first()


@pytest.mark.skipif(not hasattr(pettingzoo, "aec_registry"), reason="needs PettingZoo's registry")
@pytest.mark.parametrize("family", ["atari", "butterfly", "classic", "sisl", "mpe", "other_party"])
def test_an_install_command_names_only_extras_that_exist(family, request):
    name = f"{family}/absent-v0"
    pettingzoo.register("aec", name, entry_point="absent_package:env")
    request.addfinalizer(lambda: pettingzoo.aec_registry.pop(name))
    with pytest.raises(ImportError, match="absent_package") as caught:
        mw.make(f"pettingzoo:{name}")
    extras = importlib.metadata.metadata("pettingzoo").get_all("Provides-Extra")
    extra = "'.[games]'" if family == "classic" else f"'pettingzoo[{family}]'"
    assert (extra in str(caught.value)) == (family in extras)


def test_wrap_and_make_take_what_the_other_refuses():
    for given in ("tests.support.scripted:Fixed", Fixed, lambda: Fixed(length=3)):
        with pytest.raises(TypeError, match=r"use make\(\)"):
            mw.wrap(given)
        assert mw.make(given).reset().first()


def test_openspiel_games_that_are_not_for_this_library():
    with pytest.raises(ValueError, match=r"Use open_spiel\.python\.mfg"):
        mw.make("openspiel:mfg_crowd_modelling")
    game = pyspiel.load_game("mfg_crowd_modelling(size=2,horizon=1)")
    crowd = distribution.DistributionPolicy(game, policy.UniformRandomPolicy(game))
    assert crowd.value(game.new_initial_state().child(0)) == 0.5
    for name in ("crossword", "chat_game"):
        with pytest.raises(ValueError, match="No option makes it playable"):
            history(mw.make(f"openspiel:{name}"), 3)


def test_an_rl_environment_without_its_full_state_tells_the_history():
    with pytest.raises(ValueError, match="Make it without, and pass with_history=True"):
        mw.wrap(rl_environment.Environment("kuhn_poker", include_full_state=True))
    env = mw.wrap(rl_environment.Environment("kuhn_poker"), with_history=True)
    env.reset(seed=0)
    assert len(env.infos["player_0"]["history"]) == 2
