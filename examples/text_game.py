"""Two scripted text policies play TextArena's TicTacToe. It needs the extra `textarena`.

python examples/text_game.py
"""

import re

import marl_wrappers as mw

BEST_CELLS = ["[4]", "[0]", "[2]", "[6]", "[8]", "[1]", "[3]", "[5]", "[7]"]


def free_cells(prompt: str) -> list[str]:
    """The moves that the end of the prompt offers, such as "[4]"."""
    return re.findall(r"\[\d\]", prompt.rpartition("Available Moves:")[2])


def centre_first(seen: mw.OLT) -> list[str]:
    """A policy gets all its waiting prompts at once. A model would answer them as one batch."""
    cells = [min(free_cells(prompt), key=BEST_CELLS.index) for prompt in seen.observation]
    return [f"I like the centre and the corners, so I play {cell}." for cell in cells]


def first_free(seen: mw.OLT) -> list[str]:
    return [free_cells(prompt)[0] for prompt in seen.observation]


def main() -> None:
    players = {"centre first": centre_first, "first free": first_free}
    with mw.make_vector("textarena:TicTacToe-v0", num_envs=8) as env:
        print(mw.evaluate(env, players, episodes=16, rotate_seats=True, seed=0))


if __name__ == "__main__":
    main()
