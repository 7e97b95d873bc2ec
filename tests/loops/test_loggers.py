import csv
import subprocess
import sys

import numpy as np
import pytest

import marl_wrappers as mw
from tests.experiments.reading import scalars

FILLS_THE_DISK = """
import resource, marl_wrappers as mw
logger = mw.CSVLogger("log.csv")
resource.setrlimit(resource.RLIMIT_FSIZE, (30, 30))
while True:
    logger.write({"n": 123456789})
"""


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def test_memory_keeps_copies():
    logger, row = mw.InMemoryLogger(), {"n": 1}
    logger.write(row)
    row["n"] = 2
    assert logger.data == [{"n": 1}]


def test_the_terminal_gets_short_rows_at_intervals(capsys):
    logger = mw.TerminalLogger("train", time_delta=1e6)
    logger.write({"steps": 1234567, "return": 1 / 3})
    logger.write({"steps": 2})
    assert capsys.readouterr().out == "[train] steps = 1234567 | return = 0.33333\n"


def test_a_file_is_whole_after_each_row_and_gains_columns(tmp_path):
    logger = mw.CSVLogger(path := tmp_path / "new/log.csv")
    assert not path.parent.exists()
    logger.write({"a": np.float32(0.5)})
    assert table(path) == [["a"], ["0.5"]]
    logger.write({"b": 'x,"\ny', "a": -1})
    assert table(path) == [["a", "b"], ["0.5", ""], ["-1", 'x,"\ny']]


@pytest.mark.parametrize("text", ["=1+1", "+a", "-a", "@a", "\ta", " =a"])
def test_formulas_stay_text(tmp_path, text):
    mw.CSVLogger(tmp_path / "log.csv").write({text: text})
    assert table(tmp_path / "log.csv") == [[f"'{text}"]] * 2


@pytest.mark.parametrize("saved", ["a,b\r\n1,2\r\n", "\ufeffa,b\n1,2", "a,b\n\n1,2\n\n"])
def test_a_saved_file_is_continued(tmp_path, saved):
    (path := tmp_path / "log.csv").write_bytes(saved.encode())
    mw.CSVLogger(path).write({"b": 4, "a": 3})
    assert table(path) == [["a", "b"], ["1", "2"], ["3", "4"]]


def test_another_table_is_left_alone(tmp_path):
    (path := tmp_path / "log.csv").write_text("a;b\n1;2\n")
    with pytest.raises(ValueError, match="with commas"):
        mw.CSVLogger(path).write({"a": 3})
    assert path.read_text() == "a;b\n1;2\n"


class Tensor:
    """Like PyTorch's with a gradient, it refuses to become an array."""

    shape = ()

    def item(self):
        return 0.123456789

    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("requires grad")


class ArrayLike:
    shape = ()

    def __array__(self, dtype=None, copy=None):
        return np.array(0.123456789)


@pytest.mark.parametrize("value", [Tensor(), ArrayLike(), np.array(0.123456789)])
def test_a_0_d_value_is_logged_as_its_number(tmp_path, capsys, value):
    mw.CSVLogger(tmp_path / "log.csv").write({"loss": value})
    assert table(tmp_path / "log.csv") == [["loss"], ["0.123456789"]]
    mw.TerminalLogger().write({"loss": value})
    assert capsys.readouterr().out == "loss = 0.12346\n"


def test_every_name_keeps_a_column_of_its_own(tmp_path):
    names = ["\ufeffa", "a", "a ", "", 1, "1", "=a", "'=a", "\0", "\ud800", r"\ud800", "é", "\r"]
    row = {name: number for number, name in enumerate(names)}
    for _ in range(3):
        mw.CSVLogger(tmp_path / "log.csv").write(row)
    header, *rows = table(tmp_path / "log.csv")
    assert header[1:8] == ["a", "a ", "", "1", "1 (2)", "'=a", "'=a (2)"]
    assert rows == [[str(number) for number in row.values()]] * 3


def test_a_full_disk_leaves_no_half_row(tmp_path):
    command = [sys.executable, "-B", "-c", FILLS_THE_DISK]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "File too large" in result.stderr
    assert table(tmp_path / "log.csv") == [["n"], ["123456789"], ["123456789"]]


def test_a_loop_takes_a_function_or_a_list(tmp_path):
    env, kept, called = mw.make("openspiel:kuhn_poker"), mw.InMemoryLogger(), []
    executor = mw.RandomExecutor(env)
    with mw.TensorBoardLogger(tmp_path, "train") as board:
        loop = mw.make_loop(env, executor, logger=[dict.clear, kept, called.append, board])
        results = [loop.run_episode() for _ in range(3)]
        points = [(row["steps"], row["return/player_0"]) for row in results]
        assert scalars(tmp_path, "train/return/player_0") == points
    assert kept.data == called == results
    assert [mw.make_loop(env, executor, logger=called.append).run_episode()] == called[3:]
    with pytest.raises(TypeError, match=r"or a list of those: 'log\.csv'"):
        mw.make_loop(env, executor, logger=[kept, "log.csv"])


def test_tensorboard_gets_numbers_and_keeps_earlier_files(tmp_path):
    for value in (1, 2):
        with mw.TensorBoardLogger(tmp_path / "new") as board:
            for _ in range(2):
                board.write({"x": np.array(value), "text": "3", "array": np.ones(1), "no": None})
    assert sorted(scalars(tmp_path, "x")) == [(0, 1), (0, 2), (1, 1), (1, 2)]
    assert not any(scalars(tmp_path, tag) for tag in ("text", "array", "no"))
