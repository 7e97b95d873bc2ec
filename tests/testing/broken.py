"""Environments with one deliberate fault each, and the check that is meant to find it."""

import os
import signal
import time

import gymnasium
import numpy as np
from open_spiel.python.games import kuhn_poker

import marl_wrappers as mw
from tests.testing.games import (
    Auction,
    Climb,
    Countdown,
    Drift,
    Race,
    Relay,
    SavedAuction,
    Siege,
    Slope,
    Sticks,
)

BROKEN = {}
"""From each factory to its check."""


def caught_by(check):
    def register(factory):
        BROKEN[factory] = check
        return factory

    return register


# Parallel PettingZoo environments.


@caught_by("loads")
class NoSpaceForOne(Race):
    def __init__(self):
        super().__init__()
        del self.seen_spaces["player_2"]


@caught_by("plays_without_error")
class CrashesLate(Race):
    def amend(self, observations, rewards, terminations, truncations):
        self.pace = 1 / (self.max_cycles - self.time)


@caught_by("lists_agents")
class NobodyStarts(Race):
    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.agents = []
        return {}, {}


@caught_by("specs_exist")
class SpacesVary(Race):
    made = 0

    def __init__(self):
        super().__init__()
        SpacesVary.made += 1
        self.seen_spaces["player_0"]["observation"] = gymnasium.spaces.Box(0, self.made, (3,))


@caught_by("observation_shape")
class ShortFinalObservation(Race):
    def view(self, agent):
        return super().view(agent)[: 3 if agent in self.agents else 2]


@caught_by("observation_shape")
class ForgetsDeclaredMask(Race):
    def amend(self, observations, rewards, terminations, truncations):
        for agent in observations.keys() - self.agents:
            del observations[agent]["action_mask"]


@caught_by("observation_dtype")
class DoublesAfterReset(Race):
    def view(self, agent):
        return super().view(agent).astype(np.float64 if self.time else np.float32)


@caught_by("observation_bounds")
class OvershootsGoal(Race):
    def view(self, agent):
        return super().view(agent) * np.float32([10 / self.goal, 1, 1])


@caught_by("observation_finite")
class NanInStrongWind(Race):
    def view(self, agent):
        return super().view(agent) * np.float32(np.nan if self.wind > 0.9 else 1)


@caught_by("state_fits_space")
class StateShrinks(Race):
    def state(self):
        return np.array([self.places[agent] for agent in self.agents], np.float32) / 10


@caught_by("state_stays_unchanged")
class ReusesState(Race):
    def state(self):
        buffer = vars(self).setdefault("buffer", np.zeros(3, np.float32))
        buffer[:] = super().state()
        return buffer


@caught_by("arrays_stay_unchanged")
class ReusesBuffers(Race):
    ring = 1

    def __init__(self):
        super().__init__()
        self.buffers = {agent: np.zeros((self.ring, 3), np.float32) for agent in self.seen_spaces}

    def view(self, agent):
        buffer = self.buffers[agent][self.time % self.ring]
        buffer[:] = super().view(agent)
        return buffer


@caught_by("arrays_stay_unchanged")
class ReusesRingOfBuffers(ReusesBuffers):
    ring = 4


@caught_by("allowed_actions_accepted")
class MaskIgnoresWind(Race):
    def mask(self, agent):
        return np.ones(3, np.int8)

    def run(self, agent, action):
        assert action < 2 or self.wind < 0.7, "too windy"
        return super().run(agent, action)


@caught_by("agents_are_possible")
class PaysStranger(Race):
    def amend(self, observations, rewards, terminations, truncations):
        rewards["referee"] = 1.0


@caught_by("agents_match_flags")
class KeepsFinished(Race):
    def amend(self, observations, rewards, terminations, truncations):
        self.agents = list(observations)


@caught_by("agents_match_flags")
class LeavesWithoutFlag(Race):
    def amend(self, observations, rewards, terminations, truncations):
        truncations.update(dict.fromkeys(truncations, False))


@caught_by("final_observation_exists")
class NoFinalObservation(Race):
    def amend(self, observations, rewards, terminations, truncations):
        for agent in observations.keys() - self.agents:
            del observations[agent]


@caught_by("gone_agents_not_paid")
class PaysWholeTeam(Race):
    def amend(self, observations, rewards, terminations, truncations):
        rewards.update(dict.fromkeys(self.possible_agents, sum(rewards.values())))


@caught_by("gone_agents_not_asked")
class Revives(Race):
    def amend(self, observations, rewards, terminations, truncations):
        if self.agents and "player_0" not in observations:
            self.places["player_0"] = 0
            self.agents.append("player_0")
            observations["player_0"] = self.observe("player_0")


@caught_by("reward_finite")
class InfiniteReward(Race):
    def run(self, agent, action):
        return super().run(agent, action) if action or self.time < 3 else -np.inf


@caught_by("reward_finite")
class ForgetsReward(Race):
    def amend(self, observations, rewards, terminations, truncations):
        for agent in rewards.keys() - self.agents:
            del rewards[agent]


@caught_by("seed_repeats_when_fresh")
class UnseededWind(Race):
    def seed_generator(self, seed):
        self.rng = np.random.default_rng()


@caught_by("seed_repeats_when_reused")
class SeedsOnlyOnce(Race):
    def seed_generator(self, seed):
        if not hasattr(self, "rng"):
            super().seed_generator(seed)


@caught_by("instances_are_independent")
class SharesGenerator(Race):
    def seed_generator(self, seed):
        SharesGenerator.rng = np.random.default_rng(seed)


@caught_by("closes_twice")
class ClosesOnce(Race):
    def close(self):
        del self.move_spaces


@caught_by("last_then_reset")
class ResetsOnce(Race):
    def reset(self, seed=None, options=None):
        assert not hasattr(self, "time"), "the track has been used"
        return super().reset(seed)


@caught_by("lists_agents")
class ListsAgentsOnce(Race):
    def reset(self, seed=None, options=None):
        used = hasattr(self, "agents")
        result = super().reset(seed)
        self.agents = [] if used else self.agents
        return result


@caught_by("observations_change")
class Frozen(Race):
    def observe(self, agent):
        return {"observation": np.zeros(3, np.float32), "action_mask": np.int8([1, 1, 0])}


@caught_by("actions_have_effect")
class IgnoresActions(Race):
    def run(self, agent, action):
        return super().run(agent, 1)


@caught_by("seed_has_effect")
class FixedSeed(Race):
    def seed_generator(self, seed):
        super().seed_generator(42)


@caught_by("time_limit_is_truncation")
class TerminatesOnTime(Race):
    def amend(self, observations, rewards, terminations, truncations):
        terminations.update({agent: True for agent, late in truncations.items() if late})
        truncations.update(dict.fromkeys(truncations, False))


@caught_by("truncation_is_time_limit")
class SwapsFlags(Race):
    def step(self, actions):
        observations, rewards, terminations, truncations, infos = super().step(actions)
        return observations, rewards, truncations, terminations, infos


@caught_by("truncation_is_time_limit")
class TruncatesOnWin(Race):
    max_cycles = 3

    def amend(self, observations, rewards, terminations, truncations):
        winner = max(self.places, key=self.places.get)
        rewards.update({agent: float(agent == winner and not self.agents) for agent in rewards})


@caught_by("plays_without_error")
class ResetsWithoutInfos(Race):
    def reset(self, seed=None, options=None):
        return super().reset(seed)[0]


@caught_by("episode_ends")
class Endless(Race):
    def amend(self, observations, rewards, terminations, truncations):
        self.places, self.time = dict.fromkeys(self.places, 0), 0


# Turn-based PettingZoo environments.


@caught_by("time_limit_is_truncation")
class TerminatesAfterSoManyMoves(Sticks):
    max_steps = 5

    def step(self, action):
        super().step(action)
        if action is not None and self.moves == self.max_steps:
            self.terminations = dict.fromkeys(self.agents, True)


@caught_by("observation_bounds")
class LateOverflow(Sticks):
    def view(self, agent):
        return super().view(agent) * np.float32([1, 1, 2])


@caught_by("mask_size")
class ShrinkingMask(Sticks):
    def mask(self, agent):
        return np.ones(min(self.pile, 3), np.int8)


@caught_by("mask_not_empty")
class ForbidsLastStick(Sticks):
    def mask(self, agent):
        return (np.arange(3) < self.pile - 1).astype(np.int8)


@caught_by("allowed_actions_accepted")
class MaskOffByOne(Sticks):
    def mask(self, agent):
        return (np.arange(3) <= self.pile).astype(np.int8)


@caught_by("arrays_stay_unchanged")
class ReusesMask(Sticks):
    def mask(self, agent):
        buffer = vars(self).setdefault("buffer", np.zeros(3, np.int8))
        buffer[:] = super().mask(agent)
        return buffer


@caught_by("agents_match_flags")
class NeverRetires(Sticks):
    def retire(self, action):
        pass


@caught_by("final_observation_exists")
class NoClosingTurns(Sticks):
    def step(self, action):
        super().step(action)
        if all(self.terminations.values()):
            self.agents = []


@caught_by("gone_agents_not_asked")
class SelectsRetired(Sticks):
    def retire(self, action):
        gone = self.agent_selection
        super().retire(action)
        self.agent_selection = gone


@caught_by("rewards_accumulate")
class NeverClearsTotal(Sticks):
    def collect(self, mover):
        pass


@caught_by("rewards_accumulate")
class AccumulatesTwice(Sticks):
    def _accumulate_rewards(self):
        super()._accumulate_rewards()
        super()._accumulate_rewards()


@caught_by("constant_sum_holds")
class PaysEachInFull(Sticks):
    def payments(self, loser, others):
        return {loser: -1.0} | dict.fromkeys(others, 1.0)


@caught_by("seed_repeats_when_fresh")
class UnseededSecondPile(Sticks):
    def new_pile(self):
        if any(self.terminations.values()):
            self.rng = np.random.default_rng()
        return super().new_pile()


@caught_by("seed_repeats_when_reused")
class KeepsOldPile(Sticks):
    def reset(self, seed=None, options=None):
        left_over = getattr(self, "pile", None)
        super().reset(seed)
        self.pile = left_over or self.pile


@caught_by("instances_are_independent")
class GlobalGenerator(Sticks):
    def seed_generator(self, seed):
        np.random.seed(seed)  # noqa: NPY002

    def new_pile(self):
        return np.random.randint(5, 11)  # noqa: NPY002


@caught_by("observe_has_no_side_effects")
class NoisyObserve(Sticks):
    def view(self, agent):
        return super().view(agent) * np.float32(self.rng.random())


# Gymnasium, OpenSpiel, adapters and wrappers.


@caught_by("actions_stay_unchanged")
class ScalesActionInPlace(Drift):
    def step(self, action):
        action[1][:] /= 2
        return super().step(action)


@caught_by("observation_dtype")
class SecondBoatInDoubles(Drift):
    def step(self, action):
        (first, second), *rest = super().step(action)
        return (first, second.astype(float)), *rest


class Rake(kuhn_poker.KuhnPokerState):
    def returns(self):
        return [0.9 * value if value > 0 else value for value in super().returns()]


@caught_by("constant_sum_holds")
class RakedPoker(kuhn_poker.KuhnPokerGame):
    def new_initial_state(self):
        return Rake(self)


class Unrewarded(kuhn_poker.KuhnPokerState):
    def rewards(self):
        return [0.0, 0.0]


@caught_by("rewards_accumulate")
class UnrewardedPoker(kuhn_poker.KuhnPokerGame):
    def new_initial_state(self):
        return Unrewarded(self)


@caught_by("observation_bounds")
class OverpricedAuction(Auction):
    def show(self):
        return {bidder: worth * 2 for bidder, worth in super().show().items()}


@caught_by("gone_agents_not_paid")
class PaysGuest(Countdown):
    def step(self, action):
        turn = super().step(action)
        return turn._replace(rewards={"guest": 1}) if turn.agent is None else turn


@caught_by("timesteps_fit_specs")
def wrapper_leaves_its_space():
    return mw.ObservationLambda(mw.wrap(Race()), lambda x: x * 2, lambda space: space)


class Doubling(mw.ActionWrapper):
    def transform(self, action, block):
        return action * 2


@caught_by("actions_reach_backend")
def wrapper_leaves_action_space():
    return Doubling(mw.wrap(Drift()))


@caught_by("step_gives_mid")
def wrapper_makes_nan_reward():
    return mw.RewardLambda(mw.wrap(Sticks()), lambda reward: reward or np.nan)


# The conventions of RLlib, SMAC and dm_env.


@caught_by("arrays_stay_unchanged")
class RelayReusesBuffer(Relay):
    def view(self):
        buffer = vars(self).setdefault("buffer", np.zeros(1, np.float32))
        buffer[:] = self.load
        return buffer


@caught_by("gone_agents_not_asked")
class RelayAsksRetired(Relay):
    def step(self, actions):
        seen, rewards, terminations, *rest = super().step(actions)
        return seen, rewards, terminations | {"first": self.time == 1}, *rest


@caught_by("state_stays_unchanged")
class SiegeReusesState(Siege):
    def get_obs(self):
        return [[self.wall], [self.wall]]

    def get_state(self):
        buffer = vars(self).setdefault("buffer", np.zeros(1))
        buffer[:] = self.wall
        return buffer


@caught_by("arrays_stay_unchanged")
class SlopeClimbsInPlace(Slope):
    def climb(self, action):
        self.height += action


# Batched simulators and snapshots.


@caught_by("rows_are_independent")
class SharesWind(Climb):
    def reset(self, rows, seeds, options):
        super().reset(rows, seeds, options)
        self.winds[:] = self.winds[rows][0]


@caught_by("rows_are_independent")
class PulledByNeighbour(Climb):
    holds_rows_still = False

    def step(self, actions, rows):
        super().step({agent: np.roll(each, 1) for agent, each in actions.items()}, rows)


@caught_by("final_observation_survives")
class ResetsItself(Climb):
    def step(self, actions, rows):
        super().step(actions, rows)
        self.heights[self.over] = 0
        self.winds[self.over] /= 2


@caught_by("final_observation_survives")
class ResetsItselfToAnywhere(Climb):
    """No entry of its first observation is fixed, and none lies outside the range of a start."""

    def reset(self, rows, seeds, options):
        super().reset(rows, seeds, options)
        self.heights[rows] = seeds[rows, None] % 3

    def step(self, actions, rows):
        super().step(actions, rows)
        self.winds[self.over] = (self.winds[self.over] + 0.5) % 1
        self.heights[self.over] = 0


@caught_by("rows_are_independent")
class MovesEveryRow(Climb):
    def step(self, actions, rows):
        self.winds *= 0.9
        super().step(actions, rows)


@caught_by("snapshots_are_independent")
class SnapshotSharesGenerator(SavedAuction):
    def snapshot(self):
        return self.rng, self.lots, self.worth.copy()


@caught_by("snapshots_are_independent")
class RestoreSharesGenerator(SavedAuction):
    def restore(self, snapshot, seed):
        self.rng, self.lots, self.worth = snapshot


# These are not in BROKEN: the first has two faults, and the others need `isolate=True`.


class StaysAndTerminatesOnTime(TerminatesOnTime):
    goal, max_cycles = 99, 4

    def amend(self, observations, rewards, terminations, truncations):
        super().amend(observations, rewards, terminations, truncations)
        self.agents = list(observations)


class Hangs(Race):
    def amend(self, observations, rewards, terminations, truncations):
        if self.places["player_0"] > 4:
            self.fail()

    def fail(self):
        time.sleep(600)


class Dies(Hangs):
    def fail(self):
        os.kill(os.getpid(), signal.SIGKILL)
