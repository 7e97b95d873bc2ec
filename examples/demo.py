"""Trains one executor class by self-play on two backends, then plays a standardised game."""

import marl_wrappers as mw

TRAINING_EPISODES = 25_000
GAMES = 1_000


def loss_rates(
    env: mw.Environment, episodes: int = TRAINING_EPISODES, games: int = GAMES
) -> dict[str, float]:
    """Trains by self-play, and returns how often each seat then loses to a random player."""
    env.seed(0)
    learner = mw.QLearningExecutor(env, learning_rate=0.4, gamma=0.9, epsilon=0.6, seed=0)
    # An opponent that explores makes risky moves pay, unless a loss costs more than a win earns.
    cautious = mw.RewardLambda(env, lambda reward: min(reward, 5 * reward))
    mw.make_loop(cautious, learner, label="self-play").run(num_episodes=episodes)
    learner.epsilon = 0
    rates = {}
    for seat in env.possible_agents:
        opponent = mw.RandomExecutor(env, seed=1)
        players: dict[str, mw.Executor] = dict.fromkeys(env.possible_agents, opponent)
        players[seat] = learner
        log = mw.InMemoryLogger()
        loop = mw.make_loop(env, players, logger=log, should_update=False, label="evaluation")
        loop.run(num_episodes=games)
        rates[seat] = sum(row[f"return/{seat}"] < 0 for row in log.data) / games
    return rates


def main() -> None:
    worst = 0.0
    for name in ("openspiel:tic_tac_toe", "pettingzoo:classic/tictactoe-v3"):
        print(f"{name}: {TRAINING_EPISODES:,} episodes of Q-learning by self-play", flush=True)
        for seat, rate in loss_rates(mw.make(name)).items():
            print(f"  as {seat}, lost {rate:.1%} of {GAMES:,} games to a random player")
            worst = max(worst, rate)

    env = mw.StandardizeReward(
        mw.StandardizeObservation(mw.make("pettingzoo:mpe/simple_spread-v4"))
    )
    env.seed(0)
    print(f"{env}: random play")
    executor = mw.RandomExecutor(env, seed=0)
    mw.ParallelEnvironmentLoop(env, executor, logger=mw.TerminalLogger()).run(num_episodes=3)
    if worst >= 0.02:
        raise SystemExit("The learner should lose under 2% of its games.")


if __name__ == "__main__":
    main()
