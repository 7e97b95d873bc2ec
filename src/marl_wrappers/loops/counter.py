"""Totals that outlive an episode."""


class Counter:
    """Counts things by name, such as episodes and steps. Several loops may share one.

    Args:
        **counts: Totals to start from, as when a run resumes.
    """

    def __init__(self, **counts: int) -> None:
        self._counts = counts

    def increment(self, **counts: int) -> dict[str, int]:
        """Adds to the named totals and returns all totals."""
        for name, count in counts.items():
            self._counts[name] = self._counts.get(name, 0) + count
        return self.get_counts()

    def get_counts(self) -> dict[str, int]:
        """Returns a copy of the totals."""
        return dict(self._counts)
