"""`evaluate`: plays a set number of episodes without learning, and scores the players."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from marl_wrappers.arrays.errors import WorkerError, whole_number
from marl_wrappers.arrays.sizes import check_size
from marl_wrappers.core.array_env import beneath
from marl_wrappers.core.environment import Environment, frozen, refuse_overrides, stack_of
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.stack import Stack
from marl_wrappers.core.types import Agent
from marl_wrappers.loops.executor import AnyExecutor, Executor, for_evaluation, is_executor
from marl_wrappers.loops.loop import make_loop, raw_returns_of
from marl_wrappers.loops.random import RandomExecutor, in_evaluation_phase
from marl_wrappers.rollouts.fragments import Fragments, FragmentSize
from marl_wrappers.rollouts.policies import (
    DEFAULT,
    AnyPolicy,
    PolicyCaller,
    PolicyMapping,
    by_name,
    check_alike,
    random_play_seed,
    seating,
)
from marl_wrappers.rollouts.policy_executor import SeatedPolicy
from marl_wrappers.rollouts.roster import Roster
from marl_wrappers.rollouts.scores import Evaluation, score
from marl_wrappers.rollouts.vector_sampler import VectorSampler
from marl_wrappers.vector.recovery import Recovery

LineUps: TypeAlias = list[dict[Agent, str]]
"""Each agent's player, for one episode after another. Then they begin again."""

_Outcome: TypeAlias = dict[Agent, float] | None
"""Each agent's return, or None if a worker's restart has cut the episode short."""

_STEPS_BETWEEN_LOOKS = 8
_MOST_RESTARTS_PER_ROW = 5


def evaluate(
    env: Environment,
    players: Mapping[str, AnyPolicy | AnyExecutor] | AnyPolicy | AnyExecutor = None,
    episodes: int = 100,
    *,
    policy_mapping_fn: PolicyMapping = None,
    rotate_seats: bool = False,
    seed: int | None = None,
) -> Evaluation:
    """Plays exactly `episodes` episodes, and returns how well each player did.

    Nobody learns during these episodes, and running statistics are frozen. In a vector, the
    episodes that begin first are counted. Counting those that end first would favour short
    episodes. If a worker's restart cuts one short, a later one takes its place.

    An executor gets `observe_first`, but no outcomes. If it has a `set_phase` method, it gets
    `set_phase("eval")` before the episodes and `set_phase("train")` after them.

    Args:
        env: A single environment or a vector. It is reset, and left open.
        players: A dict of players by name, or a single player. A player is a policy, as for
            `RolloutWorker`, or None for random play. In a single environment, it may also be an
            executor.
        episodes: The number of episodes to count.
        policy_mapping_fn: Returns the name of an agent's player, as for `RolloutWorker`.
        rotate_seats: Lets every player take every seat. Give one player for each of
            `possible_agents`, under any names. They start in the order of the dict, and each moves
            to the next seat after every episode.
        seed: Seeds the episodes and the random players. Other players keep their own generators.
            Afterwards the environment goes on with the seeds that it had before.

    Returns:
        A `PlayerResult` for each name.
    """
    if not isinstance(env, Environment):
        raise TypeError(f"evaluate takes an environment or a vector first, not {env!r:.100}.")
    episodes = whole_number("episodes", episodes)
    seed = None if seed is None else whole_number("seed", seed, 0)
    is_dict = isinstance(players, Mapping) and not is_executor(players)
    named: dict[str, Any] = dict(players) if is_dict else {DEFAULT: players}  # type: ignore[arg-type]
    by_name({name: None if is_executor(each) else each for name, each in named.items()})
    layout = stack_of(env).layout
    if rotate_seats:
        line_ups = _rotating(layout, list(named), policy_mapping_fn)
    else:
        members = _seating(layout, None if players is None else named, policy_mapping_fn)
        named = dict.fromkeys(members) if players is None else named
        if unseated := [name for name in named if name not in members]:
            raise ValueError(
                f"No agent plays {unseated}. Name the players after agents or groups, or give a "
                "policy_mapping_fn or rotate_seats=True."
            )
        line_ups = [{agent: name for name, agents in members.items() for agent in agents}]
    play = _play_in_vector if env.num_envs else _play_one_by_one
    check_size(f"The returns of episodes={episodes}", 8 * episodes * len(named), "Play fewer.")
    returns = np.zeros((episodes, len(named)))
    with frozen(env), _seeded(env, seed):
        for episode, by_agent in play(env, named, line_ups, episodes, seed):
            by_player: dict[str, list[float]] = {name: [] for name in named}
            for agent, name in line_ups[episode % len(line_ups)].items():
                by_player[name].append(by_agent[agent])
            returns[episode] = [sum(own) / len(own) for own in by_player.values()]
    return score(list(named), returns)


@contextlib.contextmanager
def _seeded(env: Environment, seed: int | None) -> Iterator[None]:
    """Seeds for a while. If the seed stayed, training would replay after every evaluation."""
    if seed is None:
        yield
        return
    stack = stack_of(env)
    stack.finish_sent_step()
    before = stack.get_seed_streams()
    try:
        env.seed(seed)
        yield
    except BaseException:
        with contextlib.suppress(Exception):  # a broken vector must not hide the cause
            stack.set_seed_streams(before)
        raise
    stack.set_seed_streams(before)


def _seating(
    layout: Layout, named: dict[str, Any] | None, mapping: PolicyMapping
) -> dict[str, list[Agent]]:
    try:
        return seating(layout, named, mapping)
    except ValueError as error:
        if mapping is not None:
            raise
        raise ValueError(
            f"{error} Or name the players after agents or groups, or give rotate_seats=True."
        ) from None


def _rotating(layout: Layout, names: list[str], mapping: PolicyMapping) -> LineUps:
    if mapping is not None:
        raise ValueError("rotate_seats seats the players itself, so leave out policy_mapping_fn.")
    if len(names) != len(layout.agents):
        raise ValueError(
            f"rotate_seats needs one player for each of the {len(layout.agents)} agents, but got "
            f"{names}. To have a player in several seats, give it under several names."
        )
    return [
        {agent: names[seat - turn] for seat, agent in enumerate(layout.agents)}
        for turn in range(len(names))
    ]


def _play_one_by_one(
    env: Environment, players: dict[str, Any], line_ups: LineUps, episodes: int, seed: int | None
) -> list[tuple[int, dict[Agent, float]]]:
    layout = stack_of(env).layout
    executors: dict[str, Executor] = {}
    results = []
    with contextlib.ExitStack() as phases:
        for position, (name, player) in enumerate(players.items()):
            if player is None:
                executors[name] = RandomExecutor(env, random_play_seed(seed, position))
            elif is_executor(player):
                phases.enter_context(in_evaluation_phase(player))
                executors[name] = for_evaluation(player)
            else:
                agents = [agent for each in line_ups for agent in each if each[agent] == name]
                check_alike(name, agents, layout)
                executors[name] = SeatedPolicy(env, PolicyCaller(name, layout, agents, 0, player))
        loops = [
            make_loop(env, {agent: executors[each[agent]] for agent in each})
            for each in line_ups[:episodes]
        ]
        for episode in range(episodes):
            loop = loops[episode % len(loops)]
            loop.run_episode()
            results.append((episode, raw_returns_of(loop)))
    return results


def _play_in_vector(
    env: Environment, players: dict[str, Any], line_ups: LineUps, episodes: int, seed: int | None
) -> Iterator[tuple[int, dict[Agent, float]]]:
    refuse_overrides(env, ["step", "reset"], "evaluate()")
    if executors := [name for name, player in players.items() if is_executor(player)]:
        raise TypeError(
            f"{executors} are executors, which play one environment. Give evaluate() a single "
            "environment, or policies."
        )
    arrays = stack_of(env)
    if len(line_ups) == 1:
        roster = Roster(arrays.layout, players, line_ups[0].__getitem__, None, (), seed)
    else:
        roster = Roster(
            arrays.layout, players, None, lambda n, *_: line_ups[n % len(line_ups)], (), seed
        )
    env.reset(options=arrays.status.options)
    most_cut = _MOST_RESTARTS_PER_ROW * (env.num_envs or 1)
    yield from _first_whole(_outcomes(arrays, roster), episodes, len(line_ups), most_cut)


def _outcomes(arrays: Stack, roster: Roster) -> Iterator[tuple[int, _Outcome]]:
    """Plays for ever. Episodes are numbered as they begin, and come as they end."""
    size = FragmentSize((arrays.layout.num_envs or 1) * _STEPS_BETWEEN_LOOKS)
    fragments = Fragments(size, roster)
    sampler = VectorSampler(arrays, roster, fragments, first_episode=0)
    recovery = next((each for each in beneath(arrays) if isinstance(each, Recovery)), None)
    cut_short: set[int] = set()
    unreported: list[int] = []

    def advance() -> bool:
        more = sampler.advance()
        if recovery is not None:
            unreported.extend(sampler.ended_in(recovery.cut_short))
        return more

    while True:
        summaries = fragments.next_batch(advance).finished_episodes
        cut_short.update(unreported)
        for summary in summaries:
            if summary.episode_id not in cut_short:
                yield summary.episode_id, summary.returns
        while unreported:
            yield unreported.pop(), None


def _first_whole(
    outcomes: Iterator[tuple[int, _Outcome]], episodes: int, line_ups: int, most_cut: int
) -> Iterator[tuple[int, dict[Agent, float]]]:
    """For each line-up, its share of the episodes that began first and were played to their end.

    They are numbered as if none had been cut short.
    """
    ended: dict[int, _Outcome] = {}
    awaited = list(range(line_ups))
    numbers = list(range(line_ups))
    cut_in_a_row = [0] * line_ups
    missing = episodes
    while missing:
        episode, outcome = next(outcomes)
        ended[episode] = outcome
        own = episode % line_ups
        while numbers[own] < episodes and awaited[own] in ended:
            returns = ended.pop(awaited[own])
            awaited[own] += line_ups
            if returns is not None:
                yield numbers[own], returns
                numbers[own] += line_ups
                missing -= 1
        cut_in_a_row[own] = cut_in_a_row[own] + 1 if outcome is None else 0
        if numbers[own] < episodes and cut_in_a_row[own] >= most_cut:
            raise WorkerError(
                f"Workers failed in {most_cut} episodes in a row, so evaluate() cannot finish. "
                "The warnings about their restarts name the cause."
            )
