"""After a restore, the same actions give the same timesteps, on every path."""

import copy
import itertools
import random
import threading
from functools import partial

import numpy as np
import optree
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from examples.custom_adapter import NimAdapter
from tests.support.batched import BATCHED
from tests.support.futures import assert_restores, future
from tests.support.interrupts import interrupted_at
from tests.support.playing import assert_same, differ, history, random_action
from tests.support.scripted import FORMS, Fixed, ScriptedParallel
from tests.wrappers.test_battery import CASES, WRAPPERS, backend, each_class_once

forms = pytest.mark.parametrize("form", FORMS)


@pytest.mark.parametrize(("name", "form"), CASES)
@each_class_once
def test_under_every_wrapper(name, form):
    def make():
        return WRAPPERS[name](mw.wrap(backend(name, form), with_state=True))

    assert_restores(make, positions=4, steps=14)


STACKABLE = ["FrameStack", "AppendPreviousAction", "StandardizeReward", "StickyActions"]
STACKABLE += ["DelayObservation", "TimeLimit", "PadActions", "StandardizeObservation", "FrameSkip"]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sweep_except(lambda seed: seed < 2)
def test_random_stacks_inside_and_around_vectors(seed):
    rng = random.Random(seed)
    form = list(FORMS)[seed % 2]
    names = rng.sample(STACKABLE if form == "parallel" else STACKABLE[:-1], 4)
    inside = rng.choice([0, 0, 2])

    def stacked(env, names):
        for name in names:
            env = WRAPPERS[name](env)
        return env

    def make():
        row = lambda: stacked(mw.wrap(FORMS[form]()), names[:inside])  # noqa: E731
        return stacked(mw.make_vector(row, 3), names[inside:])

    assert_restores(make, positions=5)


@forms
def test_on_closing_turns_and_at_last(form):
    assert_restores(lambda: mw.wrap(FORMS[form](nested=True, unequal=True)), 30, 6)


@pytest.mark.parametrize(
    "options",
    [
        {"keep_all_agents": True, "with_state": "observations"},
        {"env_type": "sequential", "backend_time_limit": 4},
        {"legal_actions_fn": lambda raw, agent: raw.legal[agent]},
    ],
)
def test_with_options(options):
    assert_restores(lambda: mw.make(ScriptedParallel, **options), steps=8)


@forms
@pytest.mark.parametrize("options", [{}, {"restart": True}, {"copy": False}], ids=str)
@pytest.mark.sweep_except(lambda form, options: form == "sequential" and "restart" in options)
def test_in_workers(form, options):
    def row():
        return mw.FrameStack(mw.wrap(FORMS[form]()), 2)

    factory = row if options.get("restart") else FORMS[form]
    assert_restores(lambda: mw.make_vector(factory, 3, 2, **options), positions=3)


class Copied:
    def snapshot(self):
        return copy.deepcopy(self.plays)

    def restore(self, snapshot, seeds):
        self.plays = copy.deepcopy(snapshot)


@forms
@pytest.mark.parametrize("rows", [None, 3])
@pytest.mark.sweep_except(lambda form, rows: (form == "parallel") == bool(rows))
def test_a_batched_adapter_with_the_two_methods(form, rows):
    adapter = type("Simulator", (Copied, BATCHED[form]), {})
    options = {"with_state": "observations", "keep_all_agents": form == "parallel"}
    make = partial(mw.make_vector, num_envs=rows) if rows else mw.make
    assert_restores(lambda: mw.TimeLimit(make(adapter, **options), 6), positions=9, steps=9)


def test_an_adapter_with_the_two_methods_and_one_without():
    assert_restores(lambda: mw.wrap(NimAdapter()))
    env = mw.make(BATCHED["parallel"])
    env.reset()
    with pytest.raises(TypeError, match=r"BatchedParallel has no snapshot\(\) and restore\(\)"):
        env.snapshot()


class StepsLived(mw.ObservationWrapper):
    def __init__(self, env):
        rows = (env.num_envs,) if env.num_envs else ()
        self.ages = {name: np.zeros((*rows, len(agents))) for name, agents in env.groups.items()}
        self.beneath = env
        super().__init__(env)

    def transform_space(self, space, group):
        return spaces.Box(0, np.inf, ())

    def transform(self, observation, block):
        ages = self.ages[block.group]
        ages[block.index] += 1 + self.rng.random()
        if block.first is not None:
            ages[block.index] *= ~block.first
        return ages[block.index]


class Counting(mw.FrameStack):
    count = 0

    def transform(self, observation, block):
        self.count += 1
        return super().transform(observation, block) + self.count


class Doubling(mw.Wrapper):
    factor = 1

    def step(self, action):
        self.factor *= 2
        timestep = super().step(action)
        self.extra = self.factor
        return timestep

    def restore(self, snapshot, seed=None):
        return super().restore(snapshot, seed)


@forms
@pytest.mark.parametrize("place", ["single", "around", "inside", "workers"])
@pytest.mark.sweep_except(lambda place: place != "workers")
def test_a_users_wrapper_with_attributes(form, place):
    def wrapped(env):
        return mw.ClipReward(Counting(StepsLived(env), 2))

    def single():
        return wrapped(mw.wrap(FORMS[form]()))

    makers = {
        "single": single,
        "around": lambda: wrapped(mw.make_vector(FORMS[form], 2)),
        "inside": lambda: mw.make_vector(single, 2),
        "workers": lambda: mw.make_vector(single, 2, 1),
    }
    assert_restores(makers[place], positions=3)


def test_attributes_that_came_later_are_gone_after_a_restore():
    env = Doubling(mw.wrap(Fixed()))
    env.reset()
    snapshot = env.snapshot()
    env.step({"agent_0": 0, "agent_1": 0})
    env.restore(snapshot)
    assert env.factor == 1
    assert not hasattr(env, "extra")


def test_a_wrapper_that_changes_timesteps_in_step_must_do_so_in_restore_too():
    class Negating(mw.Wrapper):
        def step(self, action):
            timestep = super().step(action)
            return timestep._replace(reward=-timestep.reward)

    env = Negating(mw.make("openspiel:cliff_walking"))
    env.reset()
    with pytest.raises(TypeError, match=r"overrides step\(\), which restore"):
        env.snapshot()


def test_running_statistics_are_left_alone():
    class Own(mw.StandardizeObservation):
        pass

    env = Own(mw.StandardizeReward(mw.wrap(ScriptedParallel())))
    timestep = env.reset(seed=0)
    snapshot = env.snapshot()
    future(env, timestep, 9)
    learned = env.state_dict()
    assert_same(env.restore(snapshot), timestep)
    assert_same(env.state_dict(), learned)
    future(env, timestep, 1)
    assert differ(env.state_dict(), learned)


@forms
@pytest.mark.parametrize("make", [mw.make, partial(mw.make_vector, num_envs=2)])
def test_writing_into_a_timestep_does_not_reach_the_snapshot(form, make):
    env = mw.StickyActions(make(FORMS[form], with_state=True), 0.5)
    timestep = env.reset(seed=0)
    snapshot = env.snapshot()
    expected = future(env, timestep, 5)
    for _ in range(2):
        for array in optree.tree_leaves((timestep, env.extras)):
            if isinstance(array, np.ndarray) and array.flags.writeable:
                array[...] = 0
        timestep = env.restore(snapshot)
        assert_same(future(env, timestep, 5), expected)


@forms
@pytest.mark.parametrize("make", [mw.make, partial(mw.make_vector, num_envs=2, num_workers=2)])
@pytest.mark.sweep_except(lambda make: make is mw.make)
def test_a_seed_draws_the_future_anew(form, make):
    with make(FORMS[form]) as env:
        timestep = env.reset(seed=0)
        snapshot = env.snapshot()
        futures = [future(env, env.restore(snapshot, seed=seed), 30) for seed in (None, 1, 2, 1)]
    for each in futures:
        assert_same(each[0][0][0], timestep)
    assert_same(futures[1], futures[3])
    for first, second in itertools.combinations(futures[:3], 2):
        assert differ(first[1], second[1])
        assert differ(first[-5:], second[-5:])


def test_a_seed_reaches_the_wrappers_chance():
    game = mw.make("openspiel:cliff_walking", with_history=True)
    env = StepsLived(mw.StickyActions(game, 0.5))
    env.reset(seed=0)
    snapshot = env.snapshot()

    def walk(seed):
        env.restore(snapshot, seed=seed)
        ages = [env.step(action).observation.observation for action in [1, 2] * 10]
        return ages, env.infos["player_0"]["history"]

    assert walk(1) == walk(1)
    assert all(first != second for first, second in zip(walk(1), walk(2), strict=True))


def test_the_options_of_later_episodes_come_back():
    env = mw.FrameSkip(mw.wrap(ScriptedParallel()), 2)
    timestep = env.reset(options={"level": 1})
    snapshot = env.snapshot()
    env.reset(options={"level": 2})
    future(env, env.restore(snapshot), 30)
    assert timestep.first()
    assert env.environment.options == {"level": 1}


GAME = "openspiel:connect_four"


@pytest.mark.parametrize(
    "make_other",
    [
        lambda: mw.FrameStack(mw.make("openspiel:tic_tac_toe"), 2),
        lambda: mw.FrameStack(mw.make(GAME, x_in_row=5), 2),
        lambda: mw.FrameStack(mw.make("openspiel:misere(game=connect_four())"), 2),
        lambda: mw.FrameStack(mw.make(GAME, with_state=True), 2),
        lambda: mw.FrameStack(mw.make(GAME, backend_time_limit=9), 2),
        lambda: mw.FrameStack(mw.make(GAME), 3),
        lambda: mw.FrameStack(mw.ClipReward(mw.make(GAME)), 2),
        lambda: mw.FrameStack(mw.make_vector(GAME, 1), 2),
        lambda: mw.make(GAME),
    ],
)
def test_a_snapshot_from_another_kind_of_environment_changes_nothing(make_other):
    other = make_other()
    other.reset()
    env = mw.FrameStack(mw.make(GAME), 2)
    expected = history(env, 1)
    action = random_action(env, env.reset(seed=0), np.random.default_rng(0))
    with pytest.raises(ValueError, match="made differently"):
        env.restore(other.snapshot())
    assert_same(env.step(action), expected[1])


@pytest.mark.parametrize(
    ("make", "values"),
    [
        (lambda steps: mw.TimeLimit(mw.make(GAME), steps), (5, 6)),
        (lambda length: mw.make(Fixed, length=length), (5, 6)),
        (lambda length: mw.make_vector(Fixed, 2, 1, length=length), (5, 6)),
        (lambda workers: mw.make_vector(Fixed, 2, workers), (0, 1)),
        (lambda n: mw.make_vector(lambda: mw.TimeLimit(mw.make(Fixed), n), 2), (5, 6)),
        (lambda n: mw.make_vector([Fixed, partial(Fixed, length=n)]), (5, 6)),
        (lambda n: mw.wrap(mw.make("pettingzoo:classic/rps-v2", max_cycles=n).environment), (5, 6)),
    ],
)
def test_other_arguments_are_told_apart(make, values):
    with make(values[0]) as env, make(values[1]) as other:
        other.reset()
        with pytest.raises(ValueError, match="made differently"):
            env.restore(other.snapshot())


def test_a_difference_after_long_arguments_is_shown():
    env, other = (mw.make(lambda **_: Fixed(), a="x" * 500, z=z) for z in (5, 6))
    other.reset()
    with pytest.raises(ValueError, match=r"'z': 6.*'z': 5"):
        env.restore(other.snapshot())


def test_functions_and_keywords_do_not_make_environments_differ():
    env = mw.TimeLimit(mw.RewardLambda(mw.make(GAME), lambda reward: reward), 5)
    other = mw.TimeLimit(mw.RewardLambda(mw.make(GAME), lambda reward: reward), max_steps=5)
    first = other.reset()
    assert_same(env.restore(other.snapshot()), first)


def test_a_wrapper_may_have_any_attributes_and_arguments():
    class Own(mw.Wrapper):
        def __init__(self, environment, config, *more, **rest):
            self._origin = self._settings = config
            super().__init__(environment)

    def make(size):
        config = {"size": size, "table": np.zeros(10**6)}
        config["itself"] = config
        return Own(mw.make(GAME), config, 1, 2, flag=True)

    env = make(1)
    first = env.reset()
    assert_same(make(1).restore(env.snapshot()), first)
    with pytest.raises(ValueError, match=r"'size': 1.*'size': 2"):
        make(2).restore(env.snapshot())


def test_mistakes():
    env = mw.make(GAME)
    with pytest.raises(RuntimeError, match=r"reset\(\) before snapshot"):
        env.snapshot()
    with pytest.raises(TypeError, match=r"what snapshot\(\) returned"):
        env.restore(env.reset())
    with pytest.raises(ValueError, match="seed must be"):
        env.restore(env.snapshot(), seed=-1)
    snapshot = env.snapshot()
    env.send(0)
    with pytest.raises(RuntimeError, match="recv"):
        env.snapshot()
    env.close()
    with pytest.raises(RuntimeError, match="closed"):
        env.restore(snapshot)


def test_what_cannot_be_copied_is_named_and_the_episode_goes_on():
    raw = Fixed()
    raw.lock = threading.Lock()
    with mw.wrap(raw) as env:
        env.reset()
        with pytest.raises(TypeError, match=r"cannot copy Fixed .*lock"):
            env.snapshot()
        assert env.step({"agent_0": 0, "agent_1": 0}).mid()


@pytest.mark.parametrize("make", [mw.make, partial(mw.make_vector, num_envs=2, num_workers=1)])
def test_an_interrupted_restore_is_whole_or_asks_for_a_reset(make, monkeypatch):
    with mw.FrameStack(make("openspiel:kuhn_poker"), 2) as env:
        first = env.reset(seed=0)
        snapshot = env.snapshot()
        action = random_action(env, first, np.random.default_rng(0))
        second = env.step(action)
        later = env.snapshot()
        third = env.step(action)
        refusals = 0
        for line in itertools.count():
            env.restore(later)
            if not interrupted_at(line, partial(env.restore, snapshot)):
                break
            try:
                timestep = env.step(action)
            except RuntimeError as error:
                assert "Call reset()" in str(error)
                refusals += 1
            else:
                assert not (differ(timestep, second) and differ(timestep, third))
        assert refusals > 10


def test_a_search_inside_a_loop_leaves_its_results_alone():
    env = mw.make("openspiel:cliff_walking", horizon=5)

    class LooksAhead:
        def select_action(self, agent, observation):
            snapshot = env.snapshot()
            env.step(1)
            env.restore(snapshot)
            return 1

    result = mw.make_loop(env, LooksAhead()).run_episode()
    assert (result["mean_raw_return"], result["episode_length"]) == (-5, 5)
    assert mw.evaluate(env, {"player_0": LooksAhead()}, 2)["player_0"].mean_return == -5
