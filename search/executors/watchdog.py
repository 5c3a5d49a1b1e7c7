"""Hang detection that tolerates slow jobs and loaded machines."""

HANG_TIMEOUT_SECONDS = 60.0
# Allows for imports, downloads and warm-up. It always applies to a job that reports no steps.
FIRST_STEP_FACTOR = 5
LONGEST_STEP_FACTOR = 10
MIN_CLOCK_RATE = 0.25  # applies when the job gets no CPU time, so that a deadlock times out too


class Watchdog:
    """Times the heartbeats of one job, on a clock that advances with the job's CPU time.

    Args:
        timeout: Seconds allowed without a heartbeat. `FIRST_STEP_FACTOR` multiplies it until the
            first step, and it grows to `LONGEST_STEP_FACTOR` times the longest step.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout, self._min_timeout = timeout, FIRST_STEP_FACTOR * timeout
        self._longest_step = self._since_step = self._since_heartbeat = 0.0

    @property
    def timeout(self) -> float:
        """Seconds currently allowed without a heartbeat."""
        return max(self._min_timeout, LONGEST_STEP_FACTOR * self._longest_step)

    @property
    def is_expired(self) -> bool:
        """Whether the job is considered hung."""
        return self._since_heartbeat > self.timeout

    def tick(self, wall_seconds: float, cpu_seconds: float) -> None:
        """Advance the clock by `cpu_seconds`, clamped to [MIN_CLOCK_RATE, 1] * `wall_seconds`."""
        elapsed = min(max(cpu_seconds, MIN_CLOCK_RATE * wall_seconds), wall_seconds)
        self._since_step += elapsed
        self._since_heartbeat += elapsed

    def record_heartbeat(self) -> None:
        """Record progress within a long step, such as evaluation."""
        self._longest_step, self._since_heartbeat = max(self._longest_step, self._since_step), 0.0

    def record_step(self) -> None:
        """Record the end of a training step."""
        self.record_heartbeat()
        self._min_timeout, self._since_step = self._timeout, 0.0
