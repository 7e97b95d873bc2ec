"""Sticky actions, delayed observations, and the random streams of wrappers."""

from functools import partial

import numpy as np
import pytest
import supersuit
from gymnasium import spaces

import marl_wrappers as mw
from marl_wrappers.arrays.nests import leaves
from marl_wrappers.core.array_env import Layer, beneath
from marl_wrappers.core.environment import stack_of
from tests.support.batched import BatchedParallel
from tests.support.playing import assert_same, by_agent, differ, history, play, random_action
from tests.support.rows import assert_rows_match
from tests.support.scripted import FORMS, Fixed, ScriptedParallel

SPREAD = "pettingzoo:mpe/simple_spread-v4"


def repeats(received):
    """Whether each agent's action was its previous one, when every given action was new."""
    played = np.array([[each[0] for each in joint.values()] for joint in received])
    given = np.arange(len(played))[:, None]
    stuck = played[1:] == played[:-1]
    assert (played[0] == 0).all()
    assert (stuck | (played == given)[1:]).all()
    return stuck


def counting(length):
    return Fixed(action_space=spaces.Box(0, 10**4, (1,)), length=length)


@pytest.mark.parametrize("probability", [0, 0.25, 0.9])
@pytest.mark.sweep_except(lambda probability: probability == 0.25)
def test_actions_stick_as_often_as_under_supersuit(probability):
    ours, theirs = counting(2000), counting(2000)
    envs = (
        mw.StickyActions(mw.wrap(ours), probability),
        supersuit.sticky_actions_v0(theirs, probability),
    )
    for env in envs:
        env.reset(seed=0)
        for time in range(2000):
            env.step(dict.fromkeys(ours.possible_agents, np.float32([time])))
    stuck = repeats(ours.received)
    assert stuck.mean() == pytest.approx(probability, abs=0.03)
    assert stuck.mean() == pytest.approx(repeats(theirs.received).mean(), abs=0.04)
    for together in (stuck[:, 0] & stuck[:, 1], stuck[1:] & stuck[:-1]):
        assert together.mean() == pytest.approx(probability**2, abs=0.03)


def test_each_episode_row_and_layer_draws_anew():
    vector = mw.make_vector(lambda: mw.StickyActions(mw.wrap(counting(200)), 0.5), 2)
    env = mw.StickyActions(vector, 0.5)
    env.reset(seed=0)
    for time in [*range(200), 0, *range(200)]:
        env.step({"agent": np.full((2, 2, 1), time)})
    episodes = [raw.received[start : start + 200] for raw in env.environment for start in (0, 200)]
    played = np.array([[joint["agent_0"][0] for joint in episode] for episode in episodes])
    assert len(np.unique(played, axis=0)) == 4
    assert (played == np.arange(200)).mean() == pytest.approx(0.25, abs=0.06)


@pytest.mark.parametrize("form", FORMS)
def test_an_action_sticks_only_while_it_is_legal_and_within_one_life(form):
    class Recording(FORMS[form]):
        def begin(self, seed, options):
            super().begin(seed, options)
            self.previous = {}

        def advance(self, actions):
            for agent, action in actions.items():
                wanted = int(given[agent] if form == "parallel" else given)
                previous = self.previous.get(agent)
                sticks = previous is not None and self.legal[agent][previous]
                assert action == (previous if sticks else wanted)
                changed.append(action != wanted)
            self.previous |= actions
            return super().advance(actions)

    env, changed, rng = (
        mw.StickyActions(mw.wrap(Recording(unequal=True)), 1),
        [],
        np.random.default_rng(0),
    )
    timestep = env.reset(seed=0)
    for _ in range(200):
        given = random_action(env, timestep, rng)
        timestep = env.step(given)
    assert 0.1 < np.mean(changed) < 0.5


@pytest.mark.parametrize(
    "space",
    [
        spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 1], [0, -1]]),
        spaces.Dict(a=spaces.Discrete(3, start=2), b=spaces.Tuple([spaces.MultiBinary(2)])),
    ],
)
def test_nested_actions_stick_as_a_whole(space):
    env = mw.StickyActions(mw.wrap(Fixed(action_space=space)), 1)
    _, (_, first), *_ = play(env, 5)
    assert_same(env.environment.received, [first] * 5)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("in_vector", [False, True])
def test_a_padded_bit_sticks_and_a_bit_that_has_been_forbidden_does_not(form, in_vector):
    class Bits(Fixed):
        def _report(self):
            observations, _ = super()._report()
            first_bit = self.time < 3
            masks = {"agent_0": [first_bit, 1], "agent_1": [first_bit, 1, 1]}
            return observations, {a: {"action_mask": np.int8(masks[a])} for a in masks}

    def make():
        env = mw.wrap(raw, env_type=form)
        return mw.PadActions(env, groups={"all": env.possible_agents})

    raw = Bits(action_space=[spaces.MultiBinary(2), spaces.MultiBinary(3)])
    env = mw.StickyActions(mw.make_vector(make, 1) if in_vector else make(), 1)
    env.reset()
    for bits in ([1, 0, 1], [0, 0, 0], [0, 0, 0], [0, 1, 1], [0, 0, 0]):
        if form == "sequential":
            for _ in range(2):
                env.step([bits] if in_vector else bits)
        else:
            env.step({"all": [[bits] * 2]} if in_vector else dict.fromkeys(env.agents, bits))
    assert [each["agent_0"].tolist() for each in raw.received] == [[1, 0]] * 3 + [[0, 1]] * 2


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sweep_except(lambda form: form == "sequential")
def test_sticky_rows_are_as_if_alone_wherever_the_wrappers_are(form):
    def make():
        return mw.StickyActions(mw.ClipReward(mw.wrap(FORMS[form]())), 0.3)

    with mw.make_vector(make, 3, 2) as vector:
        singles = [mw.StickyActions(make(), 0.3) for _ in range(3)]
        assert_rows_match(mw.StickyActions(vector, 0.3), singles, 50)


def test_a_refused_action_changes_no_draw():
    env = mw.StickyActions(mw.PadActions(mw.wrap(ScriptedParallel(unequal=True))), 0.5)
    steps = list(play(env, 30))
    env.reset(seed=0)
    for timestep, action in steps[1:]:
        if not env.env_done():
            with pytest.raises(mw.IllegalActionError):
                env.step(dict.fromkeys(action, 9))
        assert_same(env.step(action), timestep)


def test_declared_memory_is_all_that_the_new_layers_remember():
    class Showing(Fixed):
        """Its future depends only on the time and on the latest actions."""

        def observe(self, agent):
            return [self.time / 99, self.received[-1][agent] / 9 if self.time else 0]

    def make(seed):
        env = mw.DelayObservation(mw.StickyActions(mw.wrap(Showing(length=12)), 0.6), 3)
        env = mw.FrameSkip(env, 2, max_pool=True)
        history(env, 3, seed)
        layers = [each for each in beneath(stack_of(env)) if isinstance(each, Layer)]
        return env, leaves(tuple(layer.memory for layer in layers))

    (first, source), (second, target) = make(1), make(2)
    assert differ(source, target)
    list(map(np.copyto, target, source))
    for time in range(30):
        action = dict.fromkeys(first.possible_agents, time % 5)
        assert_same(second.step(action), first.step(action))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("n", [0, 2])
def test_each_agent_sees_its_own_earlier_observation(form, n):
    plain = mw.wrap(FORMS[form](nested=True))
    env = mw.DelayObservation(mw.wrap(FORMS[form](nested=True)), n)
    for (ours, _), (theirs, _) in zip(play(env, 80), play(plain, 80), strict=True):
        if theirs.first():
            seen = {agent: [] for agent in plain.possible_agents}
        for agent, (olt, *rest) in by_agent(plain, theirs).items():
            birth, end, _ = plain.environment.lives[agent]
            if birth <= plain.environment.time <= end:
                seen[agent].append(olt.observation)
                expected = olt._replace(observation=seen[agent][max(len(seen[agent]) - 1 - n, 0)])
                assert_same(by_agent(env, ours)[agent], (expected, *rest))


def test_the_delay_is_supersuits_after_the_first_steps():
    env = mw.DelayObservation(mw.make(SPREAD), 2)
    peer = supersuit.delay_observations_v0(mw.make(SPREAD).environment, 2)
    peer.reset(seed=0)
    for time, (timestep, action) in list(enumerate(play(env, 6)))[1:]:
        seen = peer.step({agent: int(each) for agent, each in action.items()})[0]
        if time >= 2:
            assert_same({a: each.observation for a, each in timestep.observation.items()}, seen)


def test_text_is_delayed_too():
    make = partial(mw.make, "openspiel:cliff_walking", observation_type="string")
    texts, delayed = (
        [env.step(1).observation.observation for _ in range(4)]
        for env in (make(), mw.DelayObservation(make(), 1))
    )
    assert delayed == [texts[0], *texts[:3]] != texts


def test_bad_arguments():
    for probability in (-0.1, 1.1, np.nan):
        with pytest.raises(ValueError, match="between 0 and 1"):
            mw.StickyActions(mw.wrap(Fixed()), probability)
    with pytest.raises(ValueError, match="at least 0"):
        mw.DelayObservation(mw.wrap(Fixed()), -1)


class Noisy(mw.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.held = self.rng

    def transform(self, reward, block):
        return reward + self.held.random(reward.shape)


def noise(env, seed):
    """What was added to `Fixed`'s rewards."""
    return [timestep.reward for timestep in history(env, 8, seed)]


def test_a_wrappers_rng_follows_the_seed():
    env = Noisy(mw.wrap(Fixed()))
    assert_same(noise(env, 1), noise(env, 1))
    assert differ(noise(env, 1), noise(env, 2))
    outer = mw.Wrapper(env)
    outer.reset(seed=1)
    late = outer.rng.random()
    outer.seed(1)
    assert outer.rng.random() == late
    assert len({late, env.rng.random(), np.random.default_rng(1).random()}) == 3
    assert Noisy(mw.wrap(Fixed())).rng.random() != Noisy(mw.wrap(Fixed())).rng.random()


def test_rng_is_seeded_inside_vectors_and_workers():
    with mw.make_vector(lambda: Noisy(mw.wrap(Fixed())), 2, 1) as vector:
        assert_rows_match(vector, [Noisy(mw.wrap(Fixed())) for _ in range(2)], 12)
    wrappers = [(Noisy, None)]
    with mw.make_vector(BatchedParallel, 2, 1, env_preprocess_wrappers=wrappers) as vector:
        assert_same(noise(vector, 3), noise(Noisy(mw.make_vector(BatchedParallel, 2)), 3))


def test_a_subclass_keeps_its_own_rng():
    class Before(mw.Wrapper):
        def __init__(self, env):
            assert not hasattr(self, "rng")
            self.rng = "own"
            super().__init__(env)

    class Shared(mw.Wrapper):
        rng = "own"

    after = Noisy(mw.wrap(Fixed()))
    after.rng = "own"
    for env in (Before(mw.wrap(Fixed())), Shared(mw.wrap(Fixed())), after):
        env.reset(seed=0)
        assert env.rng == "own"
