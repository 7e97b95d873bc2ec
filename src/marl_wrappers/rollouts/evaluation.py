"""`evaluate`: plays a set number of episodes without learning, and scores the players."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from marl_wrappers.arrays.errors import WorkerError, whole_number
from marl_wrappers.arrays.nests import take
from marl_wrappers.arrays.sizes import check_size
from marl_wrappers.core.array_env import beneath
from marl_wrappers.core.environment import Environment, frozen, refuse_overrides, stack_of
from marl_wrappers.core.infos import LatestInfos, checked_keys
from marl_wrappers.core.rows import places_by_value
from marl_wrappers.core.stack import Stack
from marl_wrappers.loops.executor import AnyExecutor, Executor, for_evaluation, is_executor
from marl_wrappers.loops.infos import EPISODES_TO_WATCH, InfoObserver
from marl_wrappers.loops.loop import make_loop, raw_returns_of
from marl_wrappers.loops.random import RandomExecutor, in_evaluation_phase
from marl_wrappers.rollouts.batch_size import BatchSize
from marl_wrappers.rollouts.executor import Contexts, LineUpExecutor
from marl_wrappers.rollouts.policy import DEFAULT, AnyPolicy, PolicyMapping
from marl_wrappers.rollouts.roster import Roster, UnseatedAgentError, random_play_seed
from marl_wrappers.rollouts.scores import Evaluation, score
from marl_wrappers.rollouts.vector_sampler import VectorSampler
from marl_wrappers.vector.recovery import Recovery

_STEPS_BETWEEN_LOOKS = 8
_MOST_RESTARTS_PER_ROW = 5


class PlayedEpisode(NamedTuple):
    """One counted episode of an evaluation. Its arrays have an entry for each agent.

    Attributes:
        number: Its place among the counted ones. They come in the order in which they end.
        returns: Before any reward wrapper.
        wrapped_returns: After them. None in a single environment, whose loop reports these.
    """

    number: int
    length: int
    returns: np.ndarray
    infos: LatestInfos
    wrapped_returns: np.ndarray | None = None


def evaluate(
    env: Environment,
    players: Mapping[str, AnyPolicy | AnyExecutor] | AnyPolicy | AnyExecutor = None,
    episodes: int = 100,
    *,
    policy_mapping_fn: PolicyMapping = None,
    rotate_seats: bool = False,
    seed: int | None = None,
    info_keys: Sequence[str] | None = None,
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
        info_keys: Entries of the agents' `info` that are numbers or booleans, such as
            `"battle_won"`. Each result has their values by episode, and the table has their means.

    Returns:
        A `PlayerResult` for each name.
    """
    if not isinstance(env, Environment):
        raise TypeError(f"evaluate takes an environment or a vector first, not {env!r:.100}.")
    episodes = whole_number("episodes", episodes)
    seed = None if seed is None else whole_number("seed", seed, 0)
    keys = checked_keys(info_keys)
    refuse_overrides(env, ["infos"] if keys else [], "info_keys")
    is_dict = isinstance(players, Mapping) and not is_executor(players)
    named: dict[str, Any] = dict(players) if is_dict else {DEFAULT: players}  # type: ignore[arg-type]
    random_names = players is None and not rotate_seats  # which the roster then chooses
    roster = _roster(env, None if random_names else named, policy_mapping_fn, rotate_seats, seed)
    named = dict.fromkeys(roster.names) if random_names else named
    shape = episodes, len(named), 1 + len(keys)
    check_size(f"The returns of episodes={episodes}", 8 * math.prod(shape), "Play fewer.")
    results = np.zeros(shape)
    with frozen(env), _seeded(env, seed):
        if env.num_envs:
            played = play_in_vector(env, roster, episodes, keys)
        else:
            played = _play_one_by_one(env, roster, named, episodes, seed, keys)
        for episode in played:
            results[episode.number] = _by_player(episode, roster.line_up(episode.number))
    numbers = {name: number for number, name in enumerate(roster.names)}
    results = results[:, [numbers[name] for name in named]]
    infos = {key: results[..., column] for column, key in enumerate(keys, 1)}
    return score(list(named), results[..., 0], infos)


def _by_player(episode: PlayedEpisode, line_up: np.ndarray) -> np.ndarray:
    """For each player, the mean return of its agents and then the means of their info values."""
    sizes = np.bincount(line_up)
    table = np.empty((len(sizes), 1 + episode.infos.values.shape[-1]))
    table[:, 0] = np.bincount(line_up, episode.returns) / sizes
    if table.shape[1] > 1:
        for player, agents in places_by_value(line_up):
            table[player, 1:] = take(episode.infos, agents).means()
    return table


def _roster(
    env: Environment,
    players: Mapping[str, Any] | None,
    mapping: PolicyMapping,
    rotate: bool,
    seed: int | None,
) -> Roster:
    """An executor is seated like any policy, but the roster holds None in its place."""
    given = players or {}
    executors = [name for name, player in given.items() if is_executor(player)]
    if env.num_envs and executors:
        raise TypeError(
            f"{executors} are executors, which play one environment. Give evaluate() a single "
            "environment, or policies."
        )
    policies = None if players is None else {**players, **dict.fromkeys(executors)}

    def is_asked_alone(name: str) -> bool:
        return not env.num_envs and (policies is None or policies[name] is None)

    layout = stack_of(env).layout
    try:
        roster = Roster(
            layout, policies, mapping, seed, rotate=rotate, record=(), any_kind=is_asked_alone
        )
    except UnseatedAgentError as error:
        if mapping is not None:
            raise
        raise ValueError(
            f"{error} Or name the players after agents or groups, or give rotate_seats=True."
        ) from None
    seated = set(roster.names)
    if unseated := [name for name in given if name not in seated]:
        raise ValueError(
            f"No agent plays {unseated}. Name the players after agents or groups, or give a "
            "policy_mapping_fn or rotate_seats=True."
        )
    return roster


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


def _play_one_by_one(
    env: Environment,
    roster: Roster,
    players: dict[str, Any],
    episodes: int,
    seed: int | None,
    keys: Sequence[str],
) -> Iterator[PlayedEpisode]:
    observer = InfoObserver(keys)
    executors: dict[str, Executor] = {}
    contexts = Contexts(env)
    names = roster.names
    results = []
    with contextlib.ExitStack() as phases:
        for position, (name, player) in enumerate(players.items()):
            if player is None:
                executors[name] = RandomExecutor(env, random_play_seed(seed, position))
            elif is_executor(player):
                phases.enter_context(in_evaluation_phase(player))
                executors[name] = for_evaluation(player)
        for episode in range(episodes):
            if episode == 0 or roster.fixed is None:
                line_up = roster.line_up(episode)
                policies = LineUpExecutor(roster, line_up, contexts)
                seated = (executors.get(names[number], policies) for number in line_up.tolist())
                loop = make_loop(
                    env, dict(zip(env.possible_agents, seated, strict=True)), observers=[observer]
                )
            length = loop.run_episode()["episode_length"]
            returns = np.array(list(raw_returns_of(loop).values()))
            results.append(PlayedEpisode(episode, length, returns, observer.latest))
    observer.watch.check()
    return iter(results)


def play_in_vector(
    env: Environment, roster: Roster, episodes: int, keys: Sequence[str], check_keys: bool = True
) -> Iterator[PlayedEpisode]:
    """Resets the vector, and plays the episodes that begin first to their end."""
    refuse_overrides(env, ["step", "reset"], "evaluate()")
    stack = stack_of(env)
    env.reset(options=stack.status.reset_options)
    size = BatchSize(env.num_envs * _STEPS_BETWEEN_LOOKS)
    sampler = VectorSampler(stack, size, roster, 0, keys, EPISODES_TO_WATCH)
    sampler.key_watch.unsure &= check_keys
    line_ups = 1 if roster.fixed is not None else len(roster.callers)
    most_cut = _MOST_RESTARTS_PER_ROW * env.num_envs
    yield from _first_whole(_outcomes(stack, sampler), episodes, line_ups, most_cut)
    sampler.key_watch.check()


def _outcomes(stack: Stack, sampler: VectorSampler) -> Iterator[tuple[int, PlayedEpisode | None]]:
    """Plays for ever. Episodes are numbered as they begin, and come as they end.

    One that a worker's restart has cut short comes as None.
    """
    recovery = next((each for each in beneath(stack) if isinstance(each, Recovery)), None)
    unreported: dict[int, PlayedEpisode] = {}
    while True:
        cut_short = []
        while not sampler.ready:
            sampler.advance()
            for env, episode in sampler.ended_episodes():
                number = int(episode.ids)
                if recovery is not None and recovery.cut_short[env]:
                    cut_short.append(number)
                else:
                    length = int(episode.lengths)
                    unreported[number] = PlayedEpisode(
                        number, length, episode.returns, episode.infos, episode.wrapped_returns
                    )
        for summary in sampler.ready.pop().finished_episodes:
            if summary.episode_id in unreported:
                yield summary.episode_id, unreported.pop(summary.episode_id)
        for number in cut_short:
            yield number, None


def _first_whole(
    outcomes: Iterator[tuple[int, PlayedEpisode | None]],
    episodes: int,
    line_ups: int,
    most_cut: int,
) -> Iterator[PlayedEpisode]:
    """For each line-up, its share of the episodes that began first and were played to their end.

    They are numbered as if none had been cut short.
    """
    ended: dict[int, PlayedEpisode | None] = {}
    # For each line-up: the id of the episode that it waits for, and the number which that will get.
    next_id = list(range(line_ups))
    next_number = list(range(line_ups))
    cut_in_a_row = [0] * line_ups
    missing = episodes
    while missing:
        episode_id, outcome = next(outcomes)
        ended[episode_id] = outcome
        line_up = episode_id % line_ups
        while next_number[line_up] < episodes and next_id[line_up] in ended:
            played = ended.pop(next_id[line_up])
            next_id[line_up] += line_ups
            if played is not None:
                yield played._replace(number=next_number[line_up])
                next_number[line_up] += line_ups
                missing -= 1
        cut_in_a_row[line_up] = cut_in_a_row[line_up] + 1 if outcome is None else 0
        if next_number[line_up] < episodes and cut_in_a_row[line_up] >= most_cut:
            raise WorkerError(
                f"Workers failed in {most_cut} episodes in a row, so evaluate() cannot finish. "
                "The warnings about their restarts name the cause."
            )
