import re


def test_the_summary_shows_the_return_against_a_run(shell, command):
    game = "run openspiel:kuhn_poker --seed 0 --executor q-learning"
    command(f"{game} --episodes 1 --run-id novice")
    out, err = shell(
        f"{game} --episodes 400 --eval-every 400 --eval-episodes 400 --eval-opponent runs/novice"
    )
    assert float(re.search(r"evaluation return +(\S+)", out)[1]) > 0.1
    assert not err
