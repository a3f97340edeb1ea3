"""Errors of a group of ranks, other than those that the ranks' function raises."""


class CollectiveMismatchError(RuntimeError):
    """Ranks called different collectives, or passed different shapes, dtypes or options."""


class RankAbortedError(RuntimeError):
    """Raised inside a rank to stop it, because a peer failed or the caller cancelled."""


class RankLostError(RuntimeError):
    """A worker that the ranks needed died, retired, paused or became unresponsive.

    Attributes
    ----------
    started : bool
        Whether the function may have started. If false, it has not and will not on any rank.
    """

    def __init__(
        self, message: str, started: bool = True, checkpoints: dict[str, bytes] | None = None
    ) -> None:
        super().__init__(message)
        self._checkpoints = checkpoints or {}
        self.started = started
