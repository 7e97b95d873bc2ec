"""How small chess is on disk, what writing and reading it cost, and how streaming scales."""

import multiprocessing
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import marl_wrappers as mw
from benchmarks.timing import Row, race

CHESS = "openspiel:chess"


def chess() -> Iterator[Row]:
    with (
        tempfile.TemporaryDirectory() as folder,
        mw.RolloutWorker(CHESS, rollout_fragment_length=4000, num_envs=16, seed=0) as worker,
    ):
        batch = worker.sample()
        file = Path(folder, "batch.npz")
        batch.save(file)
        one, growing = mw.Dataset(Path(folder, "one")), mw.Dataset(Path(folder, "growing"))
        one.append(batch)
        in_memory = sum(column.nbytes for column in batch["default"].values())
        for name, paths in {"a dataset": one.path.rglob("*.*"), "a saved batch": [file]}.items():
            stored = sum(path.stat().st_size for path in paths)
            detail = f"{in_memory // 1024:,} and {stored // 1024:,} KiB"
            work = f"4,000 moves of chess: their size in memory, against {name}"
            yield Row(work, in_memory / stored, 20, None, detail)

        def append() -> int:
            growing.append(batch)
            return batch.env_steps

        sides = {
            "collecting": lambda: worker.sample().env_steps,
            "appending": append,
            "reading": lambda: sum(each.env_steps for each in one.batches()),
        }
        times = race(sides, 7)
    for side, limit in (("appending", 4), ("reading", 1.5)):
        work = f"{side} moves of chess, against collecting them with random play"
        yield Row(work, times.ratio(side, "collecting"), limit, None, times.microseconds(), True)


def _stream(folder: Path) -> tuple[float, int]:
    """Its seconds, and the peak memory of this process in KiB, which includes pyarrow's own."""
    data = mw.Dataset(folder)
    next(data.minibatches(1, columns=["t"]))  # so that imports do not count
    started = time.perf_counter()
    for _ in data.minibatches(256):
        pass
    seconds = time.perf_counter() - started
    # `getrusage` would also count the process that started this one.
    return seconds, int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _fill(folder: Path, parts: int) -> None:
    with mw.RolloutWorker(CHESS, rollout_fragment_length=1000, num_envs=16, seed=0) as worker:
        for _ in range(parts):
            mw.Dataset(folder).append(worker.sample())


def streaming() -> Iterator[Row]:
    def measured(parts: int) -> tuple[float, int]:
        # A process for each job, since a peak never falls again.
        context = multiprocessing.get_context("spawn")
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
        ):
            pool.submit(_fill, Path(folder), parts).result()
            return pool.submit(_stream, Path(folder)).result()

    (few_seconds, few_peak), (many_seconds, many_peak) = measured(5), measured(50)
    work = "minibatches of chess: 50 parts of 1,000 moves against 5"
    detail = f"{many_seconds:.2f} and {few_seconds:.2f} s"
    yield Row(f"{work}, time", many_seconds / few_seconds, 12, None, detail, True)
    detail = f"{many_peak:,} and {few_peak:,} KiB"
    yield Row(f"{work}, peak memory", many_peak / few_peak, 1.5, None, detail, True)


PARTS = [chess, streaming]
