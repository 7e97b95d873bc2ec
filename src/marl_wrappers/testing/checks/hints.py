"""Warnings: what is often a mistake, but may be meant."""

from collections import defaultdict

from marl_wrappers.testing.check import Fault, Skip, check
from marl_wrappers.testing.differences import first_difference
from marl_wrappers.testing.steps import fingerprint
from marl_wrappers.testing.subject import Subject

_FEWEST_SIGHTS = 5
_FEWEST_MOVES = 100
_FEWEST_STARTS = 16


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
    if not subject.reseeds:
        raise Skip("with reseed=False there is no other seed")
    episodes = subject.repeatable_episodes()
    # One long episode may start alike by luck, as when the seed only picks the first mover.
    more_starts = [episodes[0][:1]] * (_FEWEST_STARTS - len(episodes))
    replayed = subject.replay(subject.probe(), episodes + more_starts, subject.seeds(1))
    if first_difference(replayed, ""):
        return
    moves = sum(len(episode) - 1 for episode in episodes)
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
