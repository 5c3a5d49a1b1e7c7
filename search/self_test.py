"""The self-test's steps for the sampler and the workers."""

from collections.abc import Iterator

from .config.search_space import PAPER, SearchSpace


def run_search_steps() -> Iterator[str]:
    """Yield each step's name before it runs, as the doctor's `extra_steps` requires."""
    yield "sample"
    from .scheduling.sampler import CandidateSampler

    space = SearchSpace(PAPER.axes)  # no starting points, which would be proposed without sampling
    sampler = CandidateSampler(space, seed=0)
    sampler.tell(space.get_smallest_point(), energy_mj=1.0, score=0.5)
    sampler.propose(excluded=())

    yield "start worker"
    from .executors import open_executor

    with open_executor("cpu", worker_count=1, max_job_count=1, plugins=()) as executor:
        executor.submit(abs, 0).result()
