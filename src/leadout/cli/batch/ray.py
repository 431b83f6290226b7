"""A batch's rows, answered by Ray Data's workers."""

import logging
import math
import pickle
import sys
import warnings
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any, cast

from leadout.cli.batch.job import Job
from leadout.cli.batch.rows import NumberedRow, Result, RowAnswerer
from leadout.errors import LeadoutError
from leadout.integrations.ray import (
    last_line,
    portable_name,
    ray_cluster,
    share_of_cores,
    worker_needs,
)

# A shard is this many full batches. Larger shards would keep a worker's passes fuller, but lose
# more work if it dies.
BATCHES_PER_SHARD = 4
# Retries of one worker or shard, so that a row which always kills its worker ends the run.
RESTARTS = 5


def results_from_workers(
    job: Job, rows: Sequence[NumberedRow], workers: int, address: str | None
) -> Generator[Result, None, None]:
    """Yields the results in order. Ray restarts a worker that dies, and retries its shard."""
    threads = share_of_cores(job.loading.threads, workers, address)
    needs = worker_needs(threads, job.loading.device)
    job = replace(
        job,
        model=portable_name(job.model),
        draft=portable_name(job.draft),
        loading=replace(job.loading, threads=threads),
    )
    size = min(BATCHES_PER_SHARD * job.limits.max_batch, math.ceil(len(rows) / workers))
    # Rows and results travel pickled, as Arrow has no column type for them.
    shards = [{"rows": pickle.dumps(rows[at : at + size])} for at in range(0, len(rows), size)]
    workers = min(workers, len(shards))
    with ray_cluster(address, workers, needs):
        import ray

        _configure(job)
        answered = ray.data.from_items(shards, override_num_blocks=len(shards)).map(
            cast(Any, _Worker),
            fn_constructor_args=[job],
            compute=ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=1),
            max_restarts=RESTARTS,
            max_task_retries=RESTARTS,
            **cast(Any, needs),
        )
        try:
            for block in answered.iter_batches(batch_size=None, prefetch_batches=0):
                for shard in block["results"]:
                    for result in pickle.loads(shard):
                        if isinstance(result, LeadoutError):
                            raise result
                        yield result
        except (ray.exceptions.RayError, ConnectionError) as error:
            raise LeadoutError(
                f"Ray's workers failed ({last_line(error)}); with --out, run it again to go on"
            ) from error


class _Worker:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._answerer: RowAnswerer | None = None

    def __call__(self, shard: dict[str, Any]) -> dict[str, bytes]:
        """The shard's results. An error is returned as the last item, so that Ray does not wrap
        it."""
        results: list[Result | LeadoutError] = []
        try:
            self._answerer = self._answerer or RowAnswerer(self._job)
            results += self._answerer.results(pickle.loads(shard["rows"]))
        except LeadoutError as error:
            results.append(LeadoutError(str(error)))
        return {"results": pickle.dumps(results)}


def _configure(job: Job) -> None:
    import ray.data

    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.execution_no_progress_timeout_s = -1  # a shard of long answers can take hours
    context.issue_detectors_config.detectors = []
    context.max_consecutive_actor_init_deaths = RESTARTS
    context.enable_progress_bars = context.print_on_execution_start = False
    # Ray deprecates `ray_remote_args`, but we need it to limit restarts.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    if callable(rule := job.settings.rule) and not rule.__module__.startswith("leadout."):
        # Workers cannot import a file that was loaded by its path.
        ray.cloudpickle.register_pickle_by_value(sys.modules[rule.__module__])
