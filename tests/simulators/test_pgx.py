import numpy as np
import pgx
import pytest
from pgx.tic_tac_toe import TicTacToe

import marl_wrappers as mw
from marl_wrappers.adapters.registry import known_ids
from tests.simulators.playing import (
    assert_close,
    assert_refuses_reset_options,
    assert_same_future,
    of_row,
    play,
)
from tests.simulators.raw_jax import compare_with_pgx, counted_compilations

SEEDS = list(range(20, 32))


@pytest.fixture(scope="module")
def venv():
    with mw.make_vector("pgx:tic_tac_toe", len(SEEDS)) as made:
        yield made


class ThreeMoves(TicTacToe):
    def _step(self, state, action, key):
        return super()._step(state, action, key).replace(truncated=state._step_count >= 3)


def test_a_board_game_equals_the_raw_one(venv):
    assert compare_with_pgx(venv, pgx.make("tic_tac_toe"), SEEDS, 12) == len(SEEDS)


def test_a_card_game_equals_the_raw_one():
    venv = mw.make_vector("pgx:kuhn_poker", len(SEEDS))
    assert compare_with_pgx(venv, pgx.make("kuhn_poker"), SEEDS, 8) == len(SEEDS)


def test_a_truncated_game_can_be_bootstrapped():
    venv = mw.make_vector(ThreeMoves, 2)
    assert compare_with_pgx(venv, ThreeMoves(), SEEDS[:2], 6) == 2
    for closing in play(venv, 0, 4)[0][3:]:
        assert closing.observation.terminal.all() and closing.discount.all()
        assert closing.observation.legal_actions.any(1).all()


def test_a_time_limit_shows_each_player_its_own_view():
    timesteps, _ = play(mw.TimeLimit(mw.make_vector("pgx:tic_tac_toe", 20), 3), 0, 4)
    first, second = (timestep.observation.observation for timestep in timesteps[3:])
    assert (first.sum((1, 2, 3)) == 3).all()
    assert (first == second[..., ::-1]).all()  # the planes are one's own and the other's


def test_a_row_is_what_a_wrapped_game_gives_alone(venv):
    timesteps, actions = play(venv, SEEDS, 40)
    env = mw.wrap(pgx.make("tic_tac_toe"))
    assert sum(timestep.last()[5] for timestep in timesteps) >= 3
    alone = env.reset(seed=SEEDS[5])
    for timestep, action in zip(timesteps, actions, strict=False):
        assert_close(of_row(timestep, 5), alone, 0)
        alone = env.reset() if alone.last() else env.step(action[5])


def test_a_vector_compiles_once():
    venv = mw.make_vector("pgx:kuhn_poker", 5)
    with counted_compilations() as first:
        play(venv, 0, 6)
    with counted_compilations() as later:
        play(venv, 1, 50)
    assert len(first) == 1
    assert not later


def test_an_illegal_move_is_refused_before_any_row_moves(venv):
    venv.reset(seed=0)
    venv.step(np.full(len(SEEDS), 4))
    with pytest.raises(mw.IllegalActionError):
        venv.step(np.array([0] * (len(SEEDS) - 1) + [4]))
    legal = venv.step(np.full(len(SEEDS), 8)).observation.legal_actions
    assert (legal == ~np.isin(np.arange(9), [4, 8])).all()


def test_an_action_out_of_range_changes_nothing(venv):
    def refused_step(good):
        with pytest.raises(mw.IllegalActionError):
            venv.step(good + 9)

    assert_same_future(venv, 0, refused_step)


def test_workers_split_the_rows(venv):
    with mw.make_vector("pgx:tic_tac_toe", len(SEEDS), num_workers=2) as split:
        assert_close(play(split, 3, 25), play(venv, 3, 25), 0)


def test_a_rollout_worker_samples_whole_games():
    with mw.RolloutWorker("pgx:kuhn_poker", None, None, 100, "complete_episodes", num_envs=8) as w:
        rewards = w.sample()["default"]["reward"]
    assert rewards.any() and rewards.sum() == 0


def test_reset_options_are_refused(venv):
    assert_refuses_reset_options(venv)


class Prize(TicTacToe):
    def __init__(self, prize=1.0):
        super().__init__()
        self.prize = prize

    def _step(self, state, action, key):
        state = super()._step(state, action, key)
        return state.replace(rewards=state.rewards * self.prize)


def test_a_setting_is_refused_later_and_works_in_a_factory():
    with pytest.raises(ValueError, match=r"no effect.*in a factory"):
        mw.make(Prize).set_attr("prize", 5.0)
    timesteps, _ = play(mw.make_vector(lambda: Prize(5.0), 4), 0, 11)
    assert max(timestep.reward.max() for timestep in timesteps) == 5


def test_a_subclass_must_override_the_view_of_any_player():
    class MoversView(TicTacToe):
        def observe(self, state):
            return ~super().observe(state)

    class AnyView(TicTacToe):
        def _observe(self, state, player_id):
            return ~super()._observe(state, player_id)

    with pytest.raises(ValueError, match=r"Override _observe\(\)"):
        mw.make(MoversView)
    assert mw.make(AnyView).reset().observation.observation.all()


def test_ids_and_their_errors():
    assert "pgx:connect_four" in known_ids()
    with pytest.raises(ValueError, match="Did you mean 'connect_four'"):
        mw.make("pgx:conect_four")
    with pytest.raises(ValueError, match="data of its own"):
        mw.make("pgx:bridge_bidding")
    with pytest.raises(TypeError, match="takes no arguments"):
        mw.make("pgx:go_9x9", size=5)
