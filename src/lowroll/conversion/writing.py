"""Running a conversion's jobs, so that an interruption loses little."""

import errno
import shutil
from collections.abc import Callable

from lowroll.checkpoint.writer.jobs import WriteJob
from lowroll.checkpoint.writer.shard_files import ShardFiles
from lowroll.conversion.staging import Record, Staging
from lowroll.errors import LowrollError
from lowroll.utils.memory import format_bytes

_BYTES_BETWEEN_RECORDS = 2**30


def write(
    jobs: list[WriteJob],
    shards: ShardFiles,
    staging: Staging,
    record: Record,
    progress: Callable[[int, int], None],
) -> int:
    """Run the jobs that are not on record as done. Returns the bytes of those that are."""
    if not (record.jobs_done and shards.exist_in(staging.folder)):
        record.jobs_done = 0
        staging.restart()
    resumed = sum(job.nbytes for job in jobs[: record.jobs_done])
    needed, free = sum(shards.sizes.values()) - resumed, shutil.disk_usage(staging.folder).free
    if needed > free:
        raise OSError(
            errno.ENOSPC, f"{format_bytes(needed)} is needed, and {format_bytes(free)} is free"
        )
    if not record.jobs_done:
        shards.create(staging.folder)
    progress(resumed, shards.weight_bytes)

    unrecorded = 0
    try:
        staging.save(record)
        for done, job in enumerate(jobs[record.jobs_done :], start=record.jobs_done + 1):
            written = 0
            for each in job.run():
                written += (nbytes := shards.write(staging.folder, *each))
                progress(nbytes, shards.weight_bytes)
            assert written == job.nbytes, f"{job.headers[0].name} was left unfinished"
            if (unrecorded := unrecorded + written) >= min(shards.limit, _BYTES_BETWEEN_RECORDS):
                shards.close(sync=True)
                record.jobs_done, unrecorded = done, 0
                staging.save(record)
    except LowrollError:  # the source has to change, so no later run can go on from here
        staging.forget()
        raise
    finally:
        shards.close(sync=False)
    return resumed
