"""A policy with `fixed_shape` gets one shape, and plays as it would without."""

import functools

import numpy as np
import pytest

import marl_wrappers as mw
from tests.rollouts.games import TIC_TAC_TOE, Clock, Simulator, play_clock

COMING_AND_GOING = functools.partial(Clock, agents=3, length=6, lives={0: (0, 2), 2: (3, 5)})


class Summing(mw.Policy):
    """It remembers the sum of all that it has seen, and answers padding with nonsense."""

    def __init__(self, fixed_shape):
        self.fixed_shape = fixed_shape
        self.sizes = set()

    def initial_memory(self):
        return {"total": np.float32(1)}

    def act(self, seen, context):
        count = len(seen.terminal)
        self.sizes |= {len(each) for each in (*seen, *context[:5], context.memory["total"])}
        assert not seen.terminal.all()
        assert seen.legal_actions[seen.terminal].all()
        assert not seen.observation[seen.terminal].any()
        total = context.memory["total"] + seen.observation.reshape(count, -1).sum(1) + context.t
        scores = (np.arange(seen.legal_actions.shape[1]) * total[:, None]) % 7
        actions = np.where(seen.legal_actions, scores, -1).argmax(1)
        columns = {"env": context.env_index, "agent": context.agent_index}
        return mw.Decision(np.where(seen.terminal, -99, actions), {"total": total}, columns)


def shuffled(agents):
    return lambda _, rng, names: dict(zip(agents, rng.choice(names, len(agents)), strict=True))


CLOCK_AGENTS = ["agent_0", "agent_1", "agent_2"]
CASES = {
    "parallel": (COMING_AND_GOING, {"policy_mapping_fn": lambda a: "pq"[a == "agent_1"]}, 8),
    "parallel league": (COMING_AND_GOING, {"matchmaker": shuffled(CLOCK_AGENTS)}, 12),
    "turns": (TIC_TAC_TOE, {"policy_mapping_fn": lambda a: "pq"[a == "player_1"]}, 4),
    "league in turns": (TIC_TAC_TOE, {"matchmaker": shuffled(["player_0", "player_1"])}, 4),
}


@pytest.mark.parametrize("case", CASES)
def test_a_worker_gives_one_shape_and_the_same_batches(case):
    game, seating, rows = CASES[case]

    def batches_and_sizes(fixed_shape):
        first, second = Summing(fixed_shape), Summing(fixed_shape)
        with mw.RolloutWorker(game, {"p": first, "q": None}, num_envs=4, seed=0, **seating) as w:
            batches = [w.sample()]
            w.set_policies({"p": second})
            return [*batches, w.sample()], first.sizes | second.sizes

    (fixed, sizes), (free, free_sizes) = batches_and_sizes(True), batches_and_sizes(False)
    assert sizes == {rows} != free_sizes
    assert fixed == free


@pytest.mark.parametrize(("num_envs", "rows"), [(None, 3), (5, 15)])
def test_an_evaluation_gives_one_shape_and_the_same_returns(num_envs, rows):
    def evaluated(player):
        env = mw.make_vector(COMING_AND_GOING, num_envs) if num_envs else mw.make(COMING_AND_GOING)
        with env:
            players = {"mine": player, "one": None, "two": None}
            return mw.evaluate(env, players, 9, rotate_seats=True, seed=0)["mine"].returns.tolist()

    fixed = Summing(True)
    assert evaluated(fixed) == evaluated(Summing(False))
    assert fixed.sizes == {rows}


def test_an_outside_simulator_has_rows_for_all_episodes_that_may_be_open():
    def batch_of(policy, limit):
        with mw.RolloutWorker(Simulator, policy, script=play_clock, max_open_episodes=limit) as w:
            return w.sample()

    fixed = Summing(True)
    assert batch_of(fixed, 2) == batch_of(Summing(False), 2)
    assert fixed.sizes == {8}
    with pytest.raises(ValueError, match="lower max_open_episodes"):
        batch_of(fixed, 10**9)


def test_an_illegal_action_in_a_real_row_is_refused():
    class Careless(mw.Policy):
        fixed_shape = True

        def act(self, seen, context):
            return np.zeros(len(seen.terminal), int)

    with (
        mw.RolloutWorker(TIC_TAC_TOE, Careless(), num_envs=2) as worker,
        pytest.raises(mw.IllegalActionError, match=r"Policy 'default'.*'player_1' in row 0"),
    ):
        worker.sample()
