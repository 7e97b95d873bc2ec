"""`matchmaker`, `record` and `finished_episodes`."""

import itertools

import pytest

import marl_wrappers as mw
from examples import league
from tests.rollouts.counting import Counting, assert_counts_each_life
from tests.rollouts.games import (
    TIC_TAC_TOE,
    Clock,
    Simulator,
    always,
    clock_faces,
    first_legal,
    play_clock,
)
from tests.support.scripted import AGENTS, FORMS

MODES = ["truncate_episodes", "complete_episodes"]
UNITS = ["env_steps", "agent_steps"]
TAG = "pettingzoo:mpe/simple_tag-v4"
GAMES = [*FORMS.values(), lambda: Simulator(lambda env: play_clock(env, 3), AGENTS)]


def anyone(episode_id, rng, names):
    return {agent: rng.choice(names) for agent in AGENTS}


def samples(count, game, policies, *args, **options):
    options |= {"num_envs": 3} if game in FORMS.values() else {}
    with mw.RolloutWorker(game, policies, None, *args, **{"seed": 0} | options) as worker:
        return [worker.sample() for _ in range(count)]


@pytest.mark.parametrize("game", GAMES)
@pytest.mark.parametrize(("mode", "unit"), list(itertools.product(MODES, UNITS)))
@pytest.mark.sweep_except(
    lambda mode, unit: (mode == "complete_episodes") == (unit == "agent_steps")
)
def test_each_episode_has_one_line_up_and_is_in_one_batch(game, mode, unit):
    asked = []

    def matchmaker(episode_id, rng, names):
        asked.append((episode_id, anyone(episode_id, rng, names)))
        return asked[-1][1]

    policies = {name: Counting() for name in "pqr"}
    batches = samples(25, game, policies, 7, mode, unit, matchmaker=matchmaker)
    assert [episode for episode, _ in asked] == list(range(len(asked)))
    whole = mw.SampleBatch.concatenate(batches)
    assert_counts_each_life(whole)
    last_batch, returns, lengths = {}, {}, {}
    for number, batch in enumerate(batches):
        for name, rows in batch.items():
            columns = ("episode_id", "agent_index", "reward", "next_t")
            for episode, agent, reward, time in zip(*map(rows.get, columns), strict=True):
                assert asked[episode][1][AGENTS[agent]] == name
                last_batch[episode] = number
                lengths[episode] = max(lengths.get(episode, 0), time)
                own = returns.setdefault(episode, {})
                own[AGENTS[agent]] = own.get(AGENTS[agent], 0) + reward
    finished = [(n, each) for n, batch in enumerate(batches) for each in batch.finished_episodes]
    assert whole.finished_episodes == [each for _, each in finished]
    ids = [each.episode_id for _, each in finished]
    assert len(set(ids)) == len(ids) > 3
    for number, (episode, length, paid, line_up, _) in finished:
        assert number - last_batch[episode] in ((0,) if mode == "complete_episodes" else (0, 1))
        assert (length, line_up) == (lengths[episode], asked[episode][1])
        assert {agent: paid[agent] for agent in returns[episode]} == pytest.approx(returns[episode])
    assert len(last_batch.keys() - set(ids)) <= 6


@pytest.mark.parametrize("game", FORMS.values())
def test_summaries_are_the_vectors_own_and_raw(game):
    wrappers = [(mw.RewardLambda, {"function": lambda reward: reward + 100})]
    (batch,) = samples(1, game, first_legal, 200, vector_wrappers=wrappers)
    expected = []
    with mw.make_vector(game, 3) as vector:
        timestep = vector.reset(seed=0)
        while len(expected) < len(batch.finished_episodes) + 3:
            seen = timestep.observation
            by_group = isinstance(seen, dict) and {name: first_legal(seen[name]) for name in seen}
            timestep = vector.step(by_group or first_legal(seen))
            expected += [(each.length, each.returns) for each in vector.finished_episodes]
    assert len(batch.finished_episodes) > 5
    assert all((each.length, each.returns) in expected for each in batch.finished_episodes)


def test_a_simulator_reports_the_return_of_an_agent_that_never_acts():
    def script(env):
        for training in (False, True):
            episode = env.start_episode(training_enabled=training)
            env.log_returns(episode, {"a": 1, "b": 2})
            env.get_action(episode, {"a": [0, 0]})
            env.log_returns(episode, {"a": 4, "b": 8})
            env.end_episode(episode, clock_faces(env, 1))

    (batch,) = samples(1, lambda: Simulator(script, "abc"), None, 9)
    names = dict.fromkeys("abc", "default")
    assert batch.finished_episodes == [(1, 1, {"a": 5, "b": 10, "c": 0}, names, {})]
    assert batch["default"]["reward"].tolist() == [5]


def test_an_episode_that_a_reset_cuts_short_is_reported_once():
    with mw.RolloutWorker(Clock, always(0), None, 2, agents=1, length=4) as worker:
        found = []
        for reset in (True, False, True, False):
            found.append([each[:3] for each in worker.sample().finished_episodes])
            if reset:
                worker.env.reset()
    assert found == [[], [(0, 2, {"agent_0": 3})], [(1, 4, {"agent_0": 10})], []]


@pytest.mark.parametrize("game", GAMES)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.sweep_except(lambda game, mode: mode == "truncate_episodes" or game is GAMES[0])
def test_record_leaves_out_rows_and_nothing_else(game, mode):
    def play(*args, **options):
        policies = {name: Counting() for name in "pqr"}
        return samples(8, game, policies, 7, mode, *args, matchmaker=anyone, **options)

    everything = play()
    for part, whole in zip(play(record=["q"]), everything, strict=True):
        assert part == mw.SampleBatch({"q": whole["q"]}, whole.env_steps)
        assert part.finished_episodes == whole.finished_episodes
    counted = play("agent_steps", record=["q"])
    lengths = {batch.agent_steps for batch in counted}
    assert lengths == {7} if mode == "truncate_episodes" else min(lengths) >= 7
    assert_counts_each_life(mw.SampleBatch.concatenate(counted))


def test_record_without_a_matchmaker():
    policies = {"player_0": None, "player_1": first_legal}
    (batch,) = samples(1, TIC_TAC_TOE, policies, 20, MODES[0], UNITS[1], record=["player_1"])
    assert (list(batch), batch.agent_steps) == (["player_1"], 20)
    assert batch.env_steps > 40


@pytest.mark.parametrize("game", GAMES)
@pytest.mark.parametrize("bad_call", [0, 4])
@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (dict.fromkeys(AGENTS, "qq"), "'qq', which is not the name.*Did you mean 'q'"),
        ({"red_0": "p"}, r"no entry for \['blue_0'"),
        ({"red": "p", "bleu": "q"}, "'bleu', which is no agent or group"),
        (["p", "q"], "must return a dict"),
    ],
)
@pytest.mark.sweep_except(
    lambda game, bad_call, answer: game is GAMES[0] if bad_call else isinstance(answer, list)
)
def test_a_bad_line_up_loses_nothing_and_a_seed_repeats(game, bad_call, answer, message):
    calls = itertools.count()
    policies = dict.fromkeys("pq", Counting())
    expected = samples(12, game, policies, 7, matchmaker=anyone)
    assert expected != samples(12, game, policies, 7, matchmaker=anyone, seed=1)
    batches = []
    with mw.RolloutWorker(
        game,
        policies,
        rollout_fragment_length=7,
        num_envs=3 if game in FORMS.values() else 1,
        seed=0,
        matchmaker=lambda *given: answer if next(calls) == bad_call else anyone(*given),
    ) as worker:
        with pytest.raises((ValueError, TypeError), match=message):
            batches.extend(worker.sample() for _ in range(12))
        batches += [worker.sample() for _ in range(12 - len(batches))]
    assert batches == expected


def test_a_new_name_plays_from_the_next_episode_and_a_replacement_at_once():
    def newest(episode_id, rng, names):
        return {"agent": names[-1]}

    options = {"agents": 1, "length": 4, "matchmaker": newest}
    with mw.RolloutWorker(Clock, {"old": always(1)}, None, 3, **options) as worker:
        worker.sample()
        worker.set_policies({"old": always(2), "new": always(3)})
        batch = worker.sample()
    assert {name: batch[name]["action"].tolist() for name in batch} == {"old": [2], "new": [3, 3]}


def test_a_policy_keeps_the_spaces_of_its_first_seat():
    def matchmaker(episode_id, rng, names):
        return {"adversary": "hunter", "agent": "prey" if episode_id == 0 else "hunter"}

    policies = dict.fromkeys(["prey", "hunter", "idle"])
    with mw.RolloutWorker(TAG, policies, None, 2, matchmaker=matchmaker, max_cycles=2) as worker:
        batch = worker.sample()
        with pytest.raises(ValueError, match=r"'hunter'.*unequal spaces"):
            worker.sample()
    shapes = [batch.episodes(name)["observation"].shape for name in policies]
    assert shapes == [(1, 2, 1, 14), (1, 2, 3, 16), (0, 0, 0, 16)]


def test_a_matchmaker_that_forgets_the_recorded_is_warned_of():
    def late(episode_id, rng, names):
        return {"agent": names[episode_id > 1000]}

    options = {"matchmaker": late, "record": ["q"], "agents": 1, "length": 1, "num_envs": 50}
    with pytest.warns(UserWarning, match=r"seated none of \['q'\]"):
        samples(1, Clock, dict.fromkeys("pq"), 1, MODES[0], UNITS[1], **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"record": ["defualt"]}, "Did you mean 'default'"),
        ({"record": "default"}, "must list"),
        ({"record": []}, "must list"),
        ({"matchmaker": {}}, "must be a function"),
        ({"matchmaker": anyone, "policy_mapping_fn": str}, "one of the two"),
    ],
)
def test_bad_arguments_are_clear(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mw.RolloutWorker(Clock, **options)


@pytest.mark.sweep
def test_in_the_example_later_copies_beat_earlier_ones():
    table = league.round_robin(league.train())
    assert len(table) == 4
    assert all(table[later][earlier] > 0 for earlier, later in itertools.combinations(table, 2))
    assert table["copy_3"]["copy_0"] > 0.5
