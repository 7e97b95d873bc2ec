"""Warnings: a time limit that is reported as termination, and the reverse."""

import contextlib
import copy
from collections import Counter, defaultdict

from marl_wrappers.arrays.errors import BackendError
from marl_wrappers.core.attributes import levels_of
from marl_wrappers.core.environment import stack_of
from marl_wrappers.stepping.building import books_of
from marl_wrappers.stepping.time_limit import Limit, TimeLimitTest, named_limits
from marl_wrappers.testing.check import Fault, Skip, check
from marl_wrappers.testing.probes import adapter_probe
from marl_wrappers.testing.probes.probe import Probe
from marl_wrappers.testing.subject import RecordedEpisode, Subject

_SHORTEST_UNNAMED_LIMIT = 10
_FEWEST_WINS = 3
_TRUNCATE = (
    "Set the truncation flag alone when time runs out, so that learners go on bootstrapping. If "
    "the length is a rule of the game and agents can observe it, termination is right."
)


class _UntestableError(Exception):
    """No copy of the backend can tell how an episode ended."""


@check(_TRUNCATE, warning=True)
def time_limit_is_truncation(subject: Subject) -> None:
    probe = subject.episodes[0][0].probe
    finished = subject.recording.finished
    if not probe.can_truncate:
        raise Skip("the backend has no truncation")
    if probe.options.backend_time_limit is False:
        raise Skip("backend_time_limit=False takes the flags as they are")
    if not finished:
        raise Skip("no episode ended")
    # A turn-based game may limit its rounds or its moves.
    for length_of in (_rounds, _moves):
        limit = max(map(length_of, finished))
        longest = [episode for episode in finished if length_of(episode) == limit]
        if _truncated(longest):
            return
        most = len(longest) > max(1, len(finished) / 2)
        with contextlib.suppress(_UntestableError):
            _test_on_copies(subject, longest)
            if not most:  # otherwise, raising the limit may have come too late to have an effect
                return
        name = _attribute_with_limit(probe.backend, limit)
        usual = most and limit >= _SHORTEST_UNNAMED_LIMIT
        # A game that ends with a full board or an empty deck has a usual length too.
        by_rule = sum(_decided_at_end(each) or _is_draw(each) for each in longest)
        if name or (usual and by_rule <= len(longest) / 2):
            if _truncates_its_own_ends(finished):
                raise Skip("the two flags may be swapped, as truncation_is_time_limit says")
            raise _terminated_on_time(longest, len(finished), limit, name)
    if len(finished) == 1:
        raise Skip("only one episode ended")


def _test_on_copies(subject: Subject, episodes: list[RecordedEpisode]) -> None:
    """Puts the end of each episode to the test that the books use."""
    recorded = episodes[0][0].probe
    if recorded.layout.batched or not any(named_limits(recorded.backend)):
        raise _UntestableError
    books = books_of(stack_of(subject.make()))
    probe = adapter_probe(books)
    for episode in episodes:
        test = TimeLimitTest(probe.adapter, books.generators, needed=True)
        if limit := books.generators.call(_limit_that_ends, subject, probe, test, episode):
            found = f"termination when {limit.name} is {limit.value}, but a copy with more plays on"
            fix = f"{_TRUNCATE} This library tells the two apart, but other code cannot."
            raise Fault("truncation at a time limit", found, place=episode[-1].place, fix=fix)


def _limit_that_ends(
    subject: Subject, probe: Probe, test: TimeLimitTest, episode: RecordedEpisode
) -> Limit | None:
    """Plays an episode again. None means that its end is a real one."""
    for recorded, before in subject.replay(probe, [episode[:-1]]):
        if before.movers != recorded.movers:
            raise _UntestableError
    actions = copy.deepcopy(episode[0].place.actions[_moves(episode) - 1])
    action = next(iter(actions.values())) if probe.layout.sequential else actions
    step = before.backend_steps + 1
    trial = test.before_step(action, step, _rounds(episode) if probe.layout.sequential else step)
    last = subject.step(before, actions)
    if trial is None or not last.is_last:
        raise _UntestableError
    paid = {agent: total - before.earned.get(agent, 0.0) for agent, total in last.earned.items()}
    try:
        if trial.cut_short(paid):
            return trial.limits[0]
    except BackendError:
        raise _UntestableError from None
    if trial.limits[0].value not in (step, _rounds(episode)):
        raise _UntestableError  # the limit may have struck a step before the copy was made
    return None


def _attribute_with_limit(backend: object, limit: int) -> str | None:
    levels = list(levels_of(backend))
    named = named_limits(backend)
    return next((name for level, name in named if getattr(levels[level], name) == limit), None)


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
