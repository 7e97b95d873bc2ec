"""Warnings: what is often a mistake, but may be meant."""

import contextlib
import inspect
import re
from collections import Counter, defaultdict
from itertools import islice
from numbers import Integral

import numpy as np

from marl_wrappers.testing.check import Fault, Skip, check
from marl_wrappers.testing.differences import first_difference
from marl_wrappers.testing.steps import fingerprint
from marl_wrappers.testing.subject import RecordedEpisode, Subject, choose

_LIMIT_NAME = re.compile(r"(max|limit).*(step|cycle|frame|time)|(step|time).*(max|limit)|horizon")
_SHORTEST_UNNAMED_LIMIT = 10
_FEWEST_SIGHTS = 5
_FEWEST_MOVES = 100
_FEWEST_WINS = 3
_FEWEST_STARTS = 16
_TRUNCATE = (
    "Set the truncation flag alone when time runs out, so that learners go on bootstrapping. If "
    "the length is a rule of the game and agents can observe it, termination is right."
)


@check("Build each observation from the current state, also when not rendering.", warning=True)
def observations_change(subject: Subject) -> None:
    longest = 0
    place = None
    for episode in subject.episodes:
        seen = defaultdict(list)
        for step in episode:
            for (field, agent), value in step.fingerprints.items():
                if field == "observation":
                    seen[agent].append(value)
        for values in seen.values():
            if len(set(values)) > 1:
                return
            if len(values) > longest:
                longest = len(values)
                place = episode[-1].place
    if longest < _FEWEST_SIGHTS:
        raise Skip("the episodes are too short to tell")
    found = f"that none ever changes, in up to {longest} observations by one agent"
    raise Fault("a step to change some observation", found, place=place)


@check("Check that step() uses the actions that it is given.", warning=True)
def actions_have_effect(subject: Subject) -> None:
    episodes = subject.repeatable_episodes()
    recorded = [step for episode in episodes for step in episode]
    played = subject.play(subject.probe(), subject.random_policy(1))
    changed = 0
    for first, second in zip(recorded, played, strict=False):
        if first_difference([(first, second)], ""):
            return
        if number := first.place.number:
            pair = (step.place.actions[number - 1] for step in (first, second))
            changed += len(set(map(fingerprint, pair))) - 1
    if changed < _FEWEST_MOVES:
        raise Skip("too few moves differed to tell")
    found = f"the same observations and rewards, although {changed} moves differed"
    raise Fault("other actions to lead to other episodes", found)


@check(
    "Make the generator from the seed in reset(). If the game has no chance, say so with "
    "metadata['deterministic'] = True.",
    warning=True,
)
def seed_has_effect(subject: Subject) -> None:
    if subject.episodes[0][0].probe.deterministic:
        raise Skip("the game declares that it has no chance")
    episodes = subject.repeatable_episodes()
    # One long episode may start alike by luck, as when the seed only picks the first mover.
    more_starts = [episodes[0][:1]] * (_FEWEST_STARTS - len(episodes))
    replayed = subject.replay(subject.probe(), episodes + more_starts, subject.seeds(1))
    if first_difference(replayed, ""):
        return
    moves = sum(map(_moves, episodes))
    if moves < _FEWEST_MOVES:
        raise Skip("too few moves were played to tell")
    raise Fault("another seed to give other episodes", f"the same ones, over {moves} moves")


@check("Add a time limit, or raise max_steps so that the end gets checked too.", warning=True)
def episode_ends(subject: Subject) -> None:
    if subject.recording.finished:
        return
    last = subject.episodes[0][-1].place
    if last.number < subject.max_steps:
        raise subject.stopped_by_crash() or Skip("a fault stopped play before the budget did")
    raise Fault(f"an end within {subject.max_steps} moves", "play going on", place=last)


@check(_TRUNCATE, warning=True)
def time_limit_is_truncation(subject: Subject) -> None:
    probe = subject.episodes[0][0].probe
    finished = subject.recording.finished
    if not probe.can_truncate:
        raise Skip("the backend has no truncation")
    if not finished:
        raise Skip("no episode ended")
    backend = getattr(probe.backend, "unwrapped", probe.backend)
    # A turn-based game may limit its rounds or its moves.
    for length_of in (_rounds, _moves):
        limit = max(map(length_of, finished))
        longest = [episode for episode in finished if length_of(episode) == limit]
        if _truncated(longest):
            return
        name = _attribute_with_limit(backend, limit)
        usual = len(longest) > max(1, len(finished) / 2) and limit >= _SHORTEST_UNNAMED_LIMIT
        # A game that ends with a full board or an empty deck has a usual length too.
        by_rule = sum(_decided_at_end(each) or _is_draw(each) for each in longest)
        if name or (usual and by_rule <= len(longest) / 2):
            if _truncates_its_own_ends(finished):
                raise Skip("the two flags may be swapped, as truncation_is_time_limit says")
            raise _terminated_on_time(longest, len(finished), limit, name)
    if len(finished) == 1:
        raise Skip("only one episode ended")


def _attribute_with_limit(backend: object, limit: int) -> str | None:
    for name, value in inspect.getmembers_static(backend):
        if _LIMIT_NAME.search(name.lower()) and isinstance(value, Integral) and value == limit:
            return name
    return None


def _terminated_on_time(
    longest: list[RecordedEpisode], finished: int, limit: int, name: str | None
) -> Fault:
    found = f"termination after exactly {limit} steps in {len(longest)} of {finished} episodes"
    place = longest[0][-1].place
    fix = f"{_TRUNCATE} From outside, make(..., backend_time_limit={place.number}) does it."
    same_length = all(_moves(episode) == place.number for episode in longest)
    return Fault(
        "truncation at a time limit",
        f"{found}, and {name} is {limit}" if name else found,
        place=place,
        fix=fix if same_length else None,
    )


@check(
    "Return terminations before truncations. Truncate only when time runs out, since learners "
    "bootstrap from a truncated end as if play went on. Start the clock again in reset().",
    warning=True,
)
def truncation_is_time_limit(subject: Subject) -> None:
    finished = subject.recording.finished
    if len(_truncated(finished)) < 2:
        raise subject.stopped_by_crash() or Skip("fewer than two episodes were truncated")
    if fault := _truncates_its_own_ends(finished):
        raise fault


def _truncated(episodes: list[RecordedEpisode]) -> list[RecordedEpisode]:
    return [each for each in episodes if each[-1].truncated - each[-1].terminated]


def _truncates_its_own_ends(finished: list[RecordedEpisode]) -> Fault | None:
    cut = _truncated(finished)
    expected = "termination when the game itself ends"
    # A turn-based game may limit its moves or its rounds.
    lengths = sorted(set(map(_moves, cut)))
    if len(lengths) > 1 and len(set(map(_rounds, cut))) > 1:
        found = f"truncation at {len(lengths)} lengths, from {lengths[0]} to {lengths[-1]} moves"
        return Fault(expected, found, place=min(cut, key=len)[-1].place)
    won = list(filter(_decided_at_end, cut))
    if len(won) < _FEWEST_WINS or len(won) <= len(cut) / 2:
        return None
    last = won[0][-1]
    found = f"truncation with a win, such as {last.earned}, in {len(won)} of {len(cut)} episodes"
    return Fault(expected, found, place=last.place)


def _decided_at_end(episode: RecordedEpisode) -> bool:
    """Whether only the last step pays, and pays one agent more than another."""
    last = episode[-1]
    returns = {last.earned.get(agent, 0.0) for agent in last.before}
    return len(returns) > 1 and not _anyone_paid(episode[:-1])


def _is_draw(episode: RecordedEpisode) -> bool:
    """Whether it looks like a drawn board or card game: turns, changing masks, and no payment."""
    if not episode[0].probe.layout.sequential or _anyone_paid(episode):
        return False
    masks = defaultdict(set)
    for step in episode[:-1]:
        for agent in step.movers:
            masks[agent].add(step.fingerprints.get(("action mask", agent)))
    return any(len(seen) > 1 for seen in masks.values())


def _anyone_paid(steps: RecordedEpisode) -> bool:
    return any(any(step.earned.values()) for step in steps)


def _moves(episode: RecordedEpisode) -> int:
    return len(episode) - 1


def _rounds(episode: RecordedEpisode) -> int:
    """The most actions that one agent took."""
    return max(Counter(agent for step in episode[:-1] for agent in step.movers).values())


@check("Copy an action before changing it: `action = np.clip(action, ...)`.", warning=True)
def actions_stay_unchanged(subject: Subject) -> None:
    first = subject.episodes[0]
    if not first[0].probe.used_directly:
        raise Skip("only this library calls an adapter, and it passes copies")
    if len(first) == 1:
        raise Skip("no action could be taken")
    _watch_actions(subject, ints_as_arrays=False)
    # Indexing a batch can give 0-d arrays. A backend is free to refuse them.
    with contextlib.suppress(TypeError, ValueError, LookupError, AssertionError):
        _watch_actions(subject, ints_as_arrays=True)


def _watch_actions(subject: Subject, ints_as_arrays: bool) -> None:
    policy = subject.random_policy()
    step = subject.reset(subject.probe(), next(subject.seeds()))
    for _ in islice(subject.episodes[0], 1, subject.short_run):
        actions = choose(step, policy)
        if not actions:
            return
        if ints_as_arrays:
            actions = {a: np.array(x) if isinstance(x, int) else x for a, x in actions.items()}
        step = subject.step(step, actions)
        for agent, given in step.place.actions[-1].items():
            if fingerprint(given) != fingerprint(actions.get(agent)):
                expected = f"the caller's action {given!r} to stay as it is"
                raise Fault(expected, repr(actions.get(agent)), agent)
