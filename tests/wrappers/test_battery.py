"""Every wrapper must pass all of these, in both forms, alone and around a vector."""

import copy
import inspect

import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from marl_wrappers.arrays.nests import map_leaves
from marl_wrappers.arrays.spaces import blank
from tests.support.playing import assert_fits_specs, assert_same, by_agent, history, play
from tests.support.rows import assert_rows_match
from tests.support.scripted import AGENTS, FORMS


class Continuous:
    """Turns a scripted environment's actions into vectors."""

    def action_space(self, agent):
        return spaces.Box(0, 4, (self.width(agent),))

    def advance(self, actions):
        return super().advance({agent: int(action[0]) for agent, action in actions.items()})


class Pictures:
    """Turns a scripted environment's vectors into images."""

    def observation_space(self, agent):
        space = super().observation_space(agent)
        image = spaces.Box(1, 9, (self.width(agent), 4, 3), np.uint8)
        space["observation"] = spaces.Dict(image=image, rest=space["observation"])
        return space

    def observe(self, agent):
        seen, vector = super().observe(agent), self.buffers[agent]
        image = np.resize(vector[1:], (len(vector), 4, 3)).astype(np.uint8)
        return seen | {"observation": {"image": image, "rest": seen["observation"]}}


def doubled(observation):
    return map_leaves(lambda leaf: 2.0 * leaf, observation)


WRAPPERS = {
    "CastObservation": lambda env: mw.CastObservation(env, np.float64),
    "NormalizeObservation": lambda env: mw.NormalizeObservation(env, 0.1, 0.7),
    "StandardizeObservation": mw.StandardizeObservation,
    "StandardizeObservation-agent": lambda env: mw.StandardizeObservation(
        env, per_agent=True, clip=2
    ),
    "StandardizeObservation-state": lambda env: mw.StandardizeObservation(env, include_state=True),
    "StandardizeObservation-features": lambda env: mw.StandardizeObservation(env, "features"),
    "FlattenObservation": mw.FlattenObservation,
    "FrameStack": lambda env: mw.FrameStack(env, 3),
    "PadObservations": mw.PadObservations,
    "PadObservations-groups": lambda env: mw.PadObservations(mw.PadActions(env), {"all": AGENTS}),
    "AppendAgentId": mw.AppendAgentId,
    "AppendPreviousAction": mw.AppendPreviousAction,
    "ObservationLambda": lambda env: mw.ObservationLambda(env, doubled),
    "ObservationLambda-batched": lambda env: mw.ObservationLambda(env, doubled, batched=True),
    "PadActions": mw.PadActions,
    "PadActions-groups": lambda env: mw.PadActions(
        mw.PadObservations(env), {"x": AGENTS[:2], "y": AGENTS[:1:-1]}
    ),
    "ClipAction": mw.ClipAction,
    "RescaleAction": mw.RescaleAction,
    "ClipReward": lambda env: mw.ClipReward(env, 0.25, 0.75),
    "TeamReward": lambda env: mw.TeamReward(env, "mean", 0.5),
    "RewardLambda": lambda env: mw.RewardLambda(env, lambda r: max(r, 0) + 1),
    "RewardLambda-batched": lambda env: mw.RewardLambda(env, lambda r: r + 1, batched=True),
    "StandardizeReward": mw.StandardizeReward,
    "StandardizeReward-agent": lambda env: mw.StandardizeReward(env, per_agent=True),
    "TimeLimit": lambda env: mw.TimeLimit(env, 4),
    "ValidateSpecs": mw.ValidateSpecs,
    "FrameSkip": lambda env: mw.FrameSkip(env, 3),
    "FrameSkip-pooled": lambda env: mw.FrameSkip(env, 2, max_pool=True),
    "FrameSkip-limited": lambda env: mw.TimeLimit(mw.FrameSkip(env, 3), 2),
    "StickyActions": lambda env: mw.StickyActions(env, 0.5),
    "DelayObservation": lambda env: mw.DelayObservation(env, 2),
    "ResizeObservation": lambda env: mw.ResizeObservation(env, 3, 2, channels="last"),
    "GrayscaleObservation": mw.GrayscaleObservation,
    "ActionLambda": lambda env: mw.ActionLambda(env, lambda action: action),
    "FrameStack-concatenated": lambda env: mw.FrameStack(env, 3, concatenate=True),
    "AppendAgentId-scaled": lambda env: mw.AppendAgentId(env, scale_to_bounds=True),
    "StandardizeObservation-keys": lambda env: mw.StandardizeObservation(env, keys=["image"]),
}
UNBOUNDED = {
    "NormalizeObservation": "unbounded.*StandardizeObservation",
    "AppendAgentId-scaled": "finite upper bound",
}
PARALLEL_ONLY = ("TeamReward", "FrameSkip")
CONTINUOUS = ("ClipAction", "RescaleAction")
PICTURES = ("ResizeObservation", "GrayscaleObservation", "StandardizeObservation-keys")
CASES = [
    (name, form)
    for name in WRAPPERS
    for form in FORMS
    if form == "parallel" or not name.startswith(PARALLEL_ONLY)
]
battery = pytest.mark.parametrize(("name", "form"), CASES)


def in_one_form(name, form, shift=0):
    """True for one form of each wrapper. The forms alternate, and a shift of 1 swaps them."""
    forms = [each for wrapper, each in CASES if wrapper == name]
    return form == forms[(list(WRAPPERS).index(name) + shift) % len(forms)]


each_class_once = pytest.mark.sweep_except(
    lambda name, form: "-" not in name and in_one_form(name, form, shift=1)
)


def backend(name, form, **options):
    if name in PICTURES:
        return type("Scripted", (Pictures, FORMS[form]), {})(**options)
    if name in CONTINUOUS:
        return type("Scripted", (Continuous, FORMS[form]), {})(masks=None, **options)
    return FORMS[form](**options)


def base(name, form, **options):
    return mw.wrap(backend(name, form, **options), with_state=True)


def test_the_battery_holds_every_wrapper():
    public = {name for name in mw.__all__ if inspect.isclass(getattr(mw, name))}
    wrappers = {name for name in public if issubclass(getattr(mw, name), mw.Wrapper)}
    assert {name for name in wrappers if not name.endswith("Wrapper")} <= set(WRAPPERS)


@battery
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.sweep_except(lambda name, form, nested: nested and in_one_form(name, form))
def test_specs_spaces_masks_and_absent_agents(name, form, nested):
    env = WRAPPERS[name](base(name, form, nested=nested, unequal=True))
    raw, specs, kept = env.environment, env.observation_spec(), []
    earlier = 0
    for timestep, _ in play(env, 70):
        assert_fits_specs(env, timestep)
        kept.append((timestep, copy.deepcopy(timestep)))
        for agent, (seen, reward, discount) in by_agent(env, timestep).items():
            assert env.observation_spaces[agent].contains(map_leaves(np.asarray, seen.observation))
            birth, end, _ = raw.lives[agent]
            if name.startswith("FrameSkip") and earlier <= end < raw.time:  # it left on the way
                assert seen.terminal
            elif not birth <= raw.time <= end:
                assert_same(seen.observation, blank(specs[agent].observation))
                assert (seen.terminal, reward, discount) == (True, 0, 0)
            if discount == 0:
                assert not seen.legal_actions.any()
            elif raw.masks:
                assert_same(seen.legal_actions.nonzero(), raw.legal[agent].nonzero())
            assert reward == 0 or not timestep.first()
        earlier = 0 if timestep.last() else raw.time + 1
    assert sum(timestep.first() for timestep, _ in kept) > 2
    for timestep, snapshot in kept:
        assert_same(timestep, snapshot)


@battery
@pytest.mark.sweep_except(lambda name, form: in_one_form(name, form, shift=1))
def test_an_automatic_reset_is_like_a_fresh_start(name, form):
    used, fresh = (WRAPPERS[name](base(name, form)) for _ in range(2))
    for timestep, _ in play(used, 100):
        if timestep.last():
            break
    fresh.load_state_dict(used.state_dict())
    used.seed(5)
    for timestep, action in play(fresh, 20, seed=5):
        assert_same(used.step(action), timestep)


@battery
@each_class_once
def test_around_a_vector_each_row_is_as_if_alone(name, form):
    vector = mw.make_vector(lambda: backend(name, form, nested=True), 3, with_state=True)
    vector = WRAPPERS[name](vector)
    singles = [WRAPPERS[name](base(name, form, nested=True)) for _ in range(3)]
    history(vector, 10)
    vector.freeze()  # or else the pooled statistics would run ahead of each row's own
    for single in singles:
        single.load_state_dict(vector.state_dict())
        single.freeze()
    assert_rows_match(vector, singles, 50)


@pytest.mark.parametrize(
    "name", [n for n in WRAPPERS if not n.startswith(PARALLEL_ONLY + CONTINUOUS + PICTURES)]
)
@pytest.mark.parametrize(
    "game",
    [
        "pettingzoo:classic/tictactoe-v3",
        "pettingzoo:classic/rps-v2",
        "gymnasium:Taxi",
        "gymnasium:Blackjack-v1",
        "openspiel:goofspiel",
        "openspiel:kuhn_poker",
    ],
)
@pytest.mark.sweep_except(lambda game: game.endswith(("tictactoe-v3", "Blackjack-v1", "goofspiel")))
def test_on_real_backends(name, game):
    plain, env = mw.make(game), mw.make(game)
    if name.endswith(("-groups", "-state")):
        name = name.partition("-")[0]
    if name in UNBOUNDED and game.startswith("openspiel"):
        with pytest.raises(ValueError, match=f"'player_0'.*{UNBOUNDED[name]}"):
            WRAPPERS[name](env)
        return
    env = mw.StickyActions(env, 0) if name == "StickyActions" else WRAPPERS[name](env)
    for (ours, _), (theirs, _) in zip(play(env, 3), play(plain, 3), strict=True):
        assert_fits_specs(env, ours)
        for agent, (seen, _, _) in by_agent(env, ours).items():
            assert_same(seen[1:], by_agent(plain, theirs)[agent][0][1:])
