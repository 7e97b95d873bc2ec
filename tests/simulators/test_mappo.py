"""The example, on its game that needs memory."""

from examples import mappo


def test_only_a_policy_with_memory_solves_the_game():
    with_memory, random = mappo.train(mappo.Recall, iterations=15)
    without, _ = mappo.train(mappo.Recall, iterations=15, remembers=False)
    assert with_memory["mappo"].mean_return > 0.9
    assert max(without["mappo"].mean_return, random["random"].mean_return) < 0.45
