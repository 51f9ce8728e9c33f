"""A job from its start to its end: check the input, skip what is done, and keep the workers busy."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Protocol

from forerun.batch.output import Output, open_output
from forerun.batch.progress import Progress, Totals
from forerun.batch.record import Record, with_first_defaults
from forerun.batch.results import Result, malformed
from forerun.batch.rows import Row, by_prefix, read_rows
from forerun.batch.worker import Worker
from forerun.dialects.config import ServiceConfig
from forerun.errors import InputError
from forerun.formats.atomic import check_output


class Workers(Protocol):
    rows_at_once: int

    async def record(self) -> Record: ...

    async def answer(self, row: Row) -> Result: ...


StartWorkers = Callable[[ServiceConfig, int], AbstractContextManager[Workers]]  # is told how many rows are left


def in_this_process(config: ServiceConfig, _: int) -> AbstractContextManager[Workers]:
    return closing(Worker(config))


def run_job(source: Path, target: Path, config: ServiceConfig, start: StartWorkers = in_this_process) -> Totals:
    if not source.is_file():
        cause = "it is read twice, so it must be a regular file" if source.exists() else "there is no such file"
        raise InputError(f"cannot read {source}: {cause}")
    check_output(target, [source])
    with open_output(target) as output:
        total = output.expect(read_rows(source, config.body_bytes))
        kept = output.resume(config.name)
        config = with_first_defaults(config) if output.has_unrecorded else config
        with start(config, max(total - kept, 1)) as workers:
            left = by_prefix(filter(output.lacks, read_rows(source, config.body_bytes)))
            totals = asyncio.run(_work(left, workers, output, Totals(total, kept)))
        output.finish()
    return totals


async def _work(rows: Iterator[Row], workers: Workers, output: Output, totals: Totals) -> Totals:
    async def one_at_a_time() -> None:
        for row in rows:
            result = malformed(row) if row.fault else await workers.answer(row)
            output.add(row, result.text)
            progress.count(result)

    output.begin(await workers.record())
    with closing(Progress(totals)) as progress:
        await asyncio.gather(*(one_at_a_time() for _ in range(workers.rows_at_once)))
    return totals
