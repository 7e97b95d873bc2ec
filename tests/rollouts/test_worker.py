import gc
import itertools
import tracemalloc

import numpy as np
import pytest

import marl_wrappers as mw
from marl_wrappers.arrays.nests import leaves, take
from marl_wrappers.core.seeding import row_seeds
from tests.adapters.unity_scene import respawning
from tests.rollouts.games import SPREAD, TIC_TAC_TOE, Clock, Nested, Phoenix, always, first_legal

MODES = ["truncate_episodes", "complete_episodes"]
UNITS = ["env_steps", "agent_steps"]
LIVES = {0: (0, 2), 1: (0, 4), 2: (2, 5)}


def samples(count, *args, **kwargs):
    with mw.RolloutWorker(*args, **kwargs) as worker:
        return [worker.sample() for _ in range(count)]


def test_four_agents_and_a_fragment_of_40_give_160_agent_steps():
    for batch in samples(2, Clock, rollout_fragment_length=40):
        assert (batch.env_steps, batch.agent_steps) == (40, 160)


@pytest.mark.parametrize("mode", MODES)
def test_one_step_episodes_counted_by_agent_steps(mode):
    (batch,) = samples(1, Clock, None, None, 40, mode, "agent_steps", length=1)
    assert (batch.env_steps, batch.agent_steps) == (10, 40)
    assert np.bincount(batch["default"]["agent_index"]).tolist() == [10] * 4


def test_two_policies_and_a_fragment_of_50():
    policies, mapping = {"p0": always(1), "p1": always(2)}, lambda agent: f"p{agent[-1]}"
    (batch,) = samples(1, Clock, policies, mapping, 50, agents=2)
    assert batch.env_steps == 50
    assert batch["p0"]["action"].tolist() == [1] * 50
    assert batch["p1"]["action"].tolist() == [2] * 50
    np.testing.assert_allclose(batch["p1"]["reward"], np.arange(50) % 10 + 1.2)


def test_the_losers_last_move_carries_its_loss():
    moves = iter([0, 3, 1, 4, 2])
    (batch,) = samples(1, TIC_TAC_TOE, lambda _: [next(moves)], None, 1, "complete_episodes")
    winner, loser = batch.trajectories()
    assert (winner["reward"].tolist(), loser["reward"].tolist()) == ([0, 0, 1], [0, -1])
    assert (loser["t"].tolist(), loser["next_t"].tolist()) == ([1, 3], [3, 5])
    assert (loser["discount"].tolist(), loser["terminal"].tolist()) == ([1, 0], [False, True])
    assert loser["next_observation"][-1][0].sum() == 4  # empty squares after the winning move


class Recorder(mw.Executor):
    """The loops' account of the same play: a list of rows for each agent."""

    def __init__(self, env, policy):
        self.select_actions = mw.PolicyExecutor(env, policy).select_actions
        self.agents, self.latest, self.rows = env.possible_agents, {}, {}

    def observe_first(self, timestep, extras):
        self.latest.update(timestep.observation)

    def observe(self, actions, timestep, extras):
        for agent, action in actions.items():
            before, after = self.latest[agent], timestep.observation[agent]
            row = (*before[:2], action, timestep.reward[agent], timestep.discount[agent], *after)
            self.rows.setdefault(self.agents.index(agent), []).append(plain(row))
        self.latest.update(timestep.observation)


def plain(row):
    return [np.asarray(leaf).tolist() for leaf in leaves(row)]


def by_what_it_sees(seen):
    scores = np.sin(np.asarray(seen.observation, float).reshape(len(seen.terminal), -1).sum(1))
    scores = np.sin(np.outer(100 * scores + 1, np.arange(1, seen.legal_actions.shape[1] + 1)))
    return np.where(seen.legal_actions, scores, -9).argmax(1)


@pytest.mark.parametrize(
    ("game", "options"),
    [
        ("openspiel:leduc_poker", {"players": 3}),
        ("openspiel:dots_and_boxes", {}),
        ("openspiel:goofspiel", {"num_cards": 4}),
        ("pettingzoo:classic/tictactoe-v3", {}),
        (SPREAD, {"max_cycles": 3}),
        (SPREAD, {"max_cycles": 3, "env_type": "sequential"}),
        (SPREAD, {"max_cycles": 3, "groups": {"x": ["agent_1"], "y": ["agent_2", "agent_0"]}}),
        (
            SPREAD,
            {
                "max_cycles": 3,
                "env_type": "sequential",
                "groups": {"x": ["agent_1"], "y": ["agent_2", "agent_0"]},
            },
        ),
        (Clock, {"agents": 3, "lives": LIVES, "truncate": True}),
        (Phoenix, {}),
    ],
)
@pytest.mark.parametrize(("mode", "unit"), list(itertools.product(MODES, UNITS)))
@pytest.mark.sweep_except(
    lambda mode, unit: (mode == "complete_episodes") == (unit == "agent_steps")
)
def test_fragments_hold_exactly_what_the_loops_see(game, options, mode, unit):
    names = ["observation", "legal_actions", "action", "reward", "discount"]
    names += ["next_observation", "next_legal_actions", "terminal"]
    policies = dict.fromkeys(["even", "odd"], by_what_it_sees)

    def mapping(agent):
        return "odd" if agent.endswith("1") else "even"

    batches = samples(14, game, policies, mapping, 7, mode, unit, num_envs=3, seed=5, **options)
    lengths = {getattr(batch, unit) for batch in batches}
    assert lengths == {7} if mode == "truncate_episodes" else min(lengths) >= 7
    joined = mw.SampleBatch.concatenate(batches)
    steps = {pair for rows in joined.values() for pair in zip(rows["episode_id"], rows["t"])}  # noqa: B905
    assert joined.env_steps == len(steps)
    for episode, seed in enumerate(row_seeds(5, 3)):
        with mw.make(game, **options) as env:
            env.seed(seed)
            recorder = Recorder(env, by_what_it_sees)
            mw.make_loop(env, recorder).run_episode()
        for source in batches if mode == "complete_episodes" else [joined]:
            found = {}
            for rows in source.values():
                for row in np.flatnonzero(rows["episode_id"] == episode):
                    values = tuple(take(rows[name], row) for name in names)
                    found.setdefault(rows["agent_index"][row], []).append(plain(values))
            if found:
                break
        assert found == recorder.rows


def test_reward_before_the_first_action_joins_the_first_row():
    class Gift(Phoenix):
        def reset(self, seed, options):
            return super().reset(seed, options)._replace(rewards={"bird": 100})

    batch = mw.SampleBatch.concatenate(samples(5, Gift, rollout_fragment_length=1))
    assert batch["default"]["reward"].tolist() == [101, 1, 11, 1, 1]


def test_a_new_life_within_an_episode_is_a_new_trajectory():
    (batch,) = samples(1, Phoenix, rollout_fragment_length=5)
    assert [life["t"].tolist() for life in batch.trajectories()] == [[0, 1], [2, 3, 4]]
    assert batch.returns(1, batch["default"]["next_observation"][:, 0]).tolist() == [
        *(101, 100),
        *(13, 2, 1),
    ]


def test_unity_agents_respawn_and_skip_decisions():
    batch = mw.SampleBatch.concatenate(samples(4, respawning, rollout_fragment_length=2))
    lives = batch.trajectories()
    assert [life["observation"][:, 0].tolist() for life in lives] == [
        [0, 1],
        [-2, 3],
        [-4, 5],
        [0, 3],
    ]
    assert [life["reward"].tolist() for life in lives] == [[1, 1]] * 3 + [[3, 3]]


def test_each_policy_is_called_once_a_step_on_those_who_act():
    sizes = []

    def policy(seen):
        sizes.append(len(seen.terminal))
        assert not seen.terminal.any()
        return first_legal(seen)

    groups = {"x": ["agent_0", "agent_2"], "y": ["agent_1"]}
    samples(1, Clock, policy, None, 10, num_envs=2, agents=3, lives=LIVES, groups=groups)
    assert sizes == [4, 4, 4, 4, 2]


@pytest.mark.parametrize("game", [TIC_TAC_TOE, Clock])
def test_columns_stay_with_their_rows_though_the_policy_reuses_its_arrays(game):
    kept = np.zeros(99)

    def policy(seen):
        count = len(seen.terminal)
        kept[:count] = seen.observation.reshape(count, -1) @ np.arange(seen.observation[0].size)
        seen.observation[...] = -1
        return first_legal(seen), {"sum": kept[:count], "memory": (kept[:count, None],)}

    for batch in samples(6, game, policy, None, 5, num_envs=3):
        rows = batch["default"]
        flat = rows["observation"].reshape(len(rows["t"]), -1)
        assert (rows["sum"] == flat @ np.arange(flat.shape[1])).all()
        assert (rows["memory"][0][:, 0] == rows["sum"]).all()


def test_nests_are_kept_and_an_action_that_ends_in_a_dict_is_no_column():
    def policy(seen):
        time = seen.observation["pair"][0]
        return time, {"aim": np.zeros((len(time), 2)), "keys": np.ones((len(time), 2), int)}

    (batch,) = samples(1, Nested, policy, rollout_fragment_length=3)
    _, b = batch.trajectories()
    assert b["action"][0].tolist() == b["reward"].tolist() == [0, 1, 2]
    assert b["next_observation"]["say"].tolist() == [Nested.TEXT * n for n in (1, 2, 3)]
    assert b["legal_actions"][1]["keys"][1].shape == (3, 3)
    assert "aim" not in b


def test_random_play_is_seeded_and_the_same_with_processes():
    options = {"rollout_fragment_length": 30, "num_envs": 2}
    game = "openspiel:kuhn_poker"
    first = samples(2, game, seed=1, **options)
    assert first == samples(2, game, seed=1, num_workers=1, **options)
    assert first != samples(2, game, seed=2, **options)
    (other,) = samples(1, game, seed=1, worker_index=1, **options)
    assert other["default"]["episode_id"].min() == 2**40
    assert (other["default"]["action"] != first[0]["default"]["action"]).any()


def test_unequal_groups_have_a_policy_each():
    tag = "pettingzoo:mpe/simple_tag-v4"
    for policies in (None, {"adversary": first_legal, "agent": None}):
        (batch,) = samples(1, tag, policies, rollout_fragment_length=4)
        shapes = {name: rows["observation"].shape for name, rows in batch.items()}
        assert shapes == {"adversary": (12, 16), "agent": (4, 14)}
    with pytest.raises(ValueError, match=r"unequal spaces.*PadObservations"):
        mw.RolloutWorker(tag, first_legal)


def test_a_policy_without_rows_has_empty_columns():
    def valued(seen):
        return first_legal(seen), {"value": np.ones(len(seen.terminal))}

    policies = dict.fromkeys(["agent_0", "agent_1"], valued)
    batches = samples(2, Clock, policies, None, 2, agents=2, lives={1: (2, 9)})
    assert batches[0]["agent_1"]["observation"].shape == (0, 2)
    assert batches[0].trajectories("agent_1") == []
    assert batches[0].returns(1, policy="agent_1").shape == (0,)
    assert mw.SampleBatch.concatenate(batches)["agent_1"]["value"].tolist() == [1, 1]


def test_wrappers_around_the_vector_pool_statistics():
    wrappers = [(mw.StandardizeObservation, None)]
    with mw.RolloutWorker(Clock, None, None, 30, num_envs=3, vector_wrappers=wrappers) as worker:
        rows = worker.sample()["default"]
        assert worker.env.state_dict()["v1/observation.0/group:agent/count"] == 3 * 4 * 11
    np.testing.assert_allclose(rows["next_observation"][-1, 0], 5 / np.arange(11).std(), 1e-5)


def test_the_global_state_is_a_column():
    (batch,) = samples(1, SPREAD, None, None, 6, num_envs=2, with_state=True)
    rows = batch["default"]
    for prefix in ("", "next_"):  # this game's state is all observations, end to end
        own = rows[prefix + "state"].reshape(-1, 3, 18)[np.arange(18), rows["agent_index"]]
        assert (own == rows[prefix + "observation"]).all()


def test_new_policies_act_from_the_next_step_on():
    with mw.RolloutWorker(Clock, always(1), rollout_fragment_length=3) as worker:
        worker.sample()
        worker.set_policies(lambda seen: (always(2)(seen), {"value": seen.observation[:, 0]}))
        rows = worker.sample()["default"]
        with pytest.raises(ValueError, match="Did you mean 'default'"):
            worker.set_policies({"defualt": None})
    assert rows["action"].tolist() == [2] * 12
    assert rows["value"].tolist() == rows["t"].tolist() == [3] * 4 + [4] * 4 + [5] * 4


@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [
        ([0], mw.IllegalActionError, "Policy 'default'.*action 0 of agent 'player_1'.*masked"),
        ([1, 2], mw.IllegalActionError, r"Policy 'default'.*leading shape \(1,\)"),
        (None, mw.IllegalActionError, "missing"),
        (([4], {"value": 1.0}), ValueError, "an entry for each row"),
        (([4], {"reward": [1.0]}), ValueError, "cannot attach columns named"),
        (([4], {"value": [1.0]}), ValueError, "same columns every time"),
    ],
)
def test_a_bad_answer_is_clear_and_loses_nothing(answer, error, message):
    calls = itertools.count()

    def policy(seen):
        return answer if next(calls) == 3 else first_legal(seen)

    with mw.RolloutWorker(TIC_TAC_TOE, policy, rollout_fragment_length=9) as worker:
        with pytest.raises(error, match=message):
            worker.sample()
        assert [worker.sample()] == samples(1, TIC_TAC_TOE, first_legal, None, 9)


@pytest.mark.parametrize("mode", MODES)
def test_a_failing_environment_truncates_its_episode(mode):
    calls = itertools.count()

    def fail_once():
        if next(calls) == 2:
            raise OSError("disk on fire")

    with mw.RolloutWorker(Clock, None, None, 5, mode, agents=1, length=3, on_step=fail_once) as w:
        with pytest.raises(OSError, match="disk on fire"):
            w.sample()
        rows = w.sample()["default"]
    assert rows["episode_id"].tolist() == [0, 0, 1, 1, 1]
    assert rows["terminal"].tolist() == [False, True, False, False, True]
    assert rows["discount"].tolist() == [1, 1, 1, 1, 0]
    np.testing.assert_allclose(rows["reward"], rows["next_t"] + rows["action"] / 10)


def test_a_reset_by_the_user_starts_new_episodes():
    with mw.RolloutWorker(TIC_TAC_TOE, first_legal, rollout_fragment_length=2) as worker:
        worker.sample()
        worker.env.reset()
        rows = worker.sample()["default"]
    assert (rows["episode_id"].tolist(), rows["action"].tolist()) == ([1, 1], [0, 1])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rollout_fragment_length": 0}, ValueError, "at least 1"),
        ({"batch_mode": "complete_episode"}, ValueError, "Did you mean 'complete_episodes'"),
        ({"count_steps_by": "rows"}, ValueError, "count_steps_by must be"),
        ({"num_envs": 0}, ValueError, "num_envs"),
        ({"seed": -1}, ValueError, "seed"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"worker_index": 2**23}, ValueError, "at most"),
        ({"policies": [first_legal]}, TypeError, "policies must be"),
        ({"policies": {"p": None, "q": None}}, ValueError, "Give a policy_mapping_fn"),
        ({"policies": {"p": None}, "policy_mapping_fn": str}, ValueError, "maps to 'agent_0'"),
        ({"policy_mapping_fn": {}}, TypeError, "must be a function"),
    ],
)
def test_bad_arguments_are_clear_and_leave_nothing_open(options, error, message):
    made = []
    with pytest.raises(error, match=message):
        mw.RolloutWorker(lambda: made.append(Clock()) or made[-1], **options)
    assert all(clock.closed for clock in made)


def test_each_environment_is_made_once_and_closed():
    made = []
    with mw.RolloutWorker(lambda: made.append(Clock()) or made[-1], num_envs=3) as worker:
        assert worker.env.num_envs == 3
    assert [clock.closed for clock in made] == [True] * 3
    with pytest.raises(RuntimeError, match="closed"):
        worker.sample()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.sweep
def test_memory_follows_the_fragment(mode):
    game = "openspiel:leduc_poker"  # few masks, so that their cache is full at once
    with mw.RolloutWorker(game, None, None, 50, mode, num_envs=4, seed=0) as worker:
        worker.sample()
        tracemalloc.start()
        try:
            sizes = []
            for _ in range(2):
                # Enough rows to dwarf the 60 KiB or so that the interpreter's caches fill up to.
                rows = sum(worker.sample().agent_steps for _ in range(160))
                gc.collect()
                sizes.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
    assert sizes[1] - sizes[0] < rows * 10  # a row takes over 200 bytes


def test_the_executor_batches_by_policy_and_drops_columns():
    sizes = []

    def policy(seen):
        sizes.append(len(seen.terminal))
        return always(1)(seen), {"value": seen.observation[:, 0]}

    env = mw.make(Clock, length=2)
    executor = mw.PolicyExecutor(env, {"agent_3": always(4), "agent": policy})
    result = mw.make_loop(env, executor).run_episode()
    assert sizes == [3, 3]
    assert (result["return/agent_0"], result["return/agent_3"]) == pytest.approx((3.2, 3.8))
    assert executor.select_action("agent_3", env.reset().observation["agent_3"]) == 4


def test_a_policy_with_columns_can_take_over_from_random_play():
    with mw.RolloutWorker(TIC_TAC_TOE, rollout_fragment_length=2) as worker:
        worker.sample()  # the third move still awaits its outcome
        worker.set_policies(lambda seen: (first_legal(seen), {"value": [0.5]}))
        np.testing.assert_equal(worker.sample()["default"]["value"], [np.nan, 0.5])
