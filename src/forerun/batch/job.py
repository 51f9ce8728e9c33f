"""A job from its start to its end: check the input, skip what is done, and keep the workers busy."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from forerun.batch.output import Output, open_output
from forerun.batch.progress import Progress, Totals
from forerun.batch.results import Result, malformed
from forerun.batch.rows import Row, by_prefix, read_rows
from forerun.batch.worker import Worker, rows_at_once
from forerun.errors import InputError
from forerun.formats.atomic import check_output
from forerun.server.blueprint import Blueprint


class Crew(NamedTuple):
    answer: Callable[[Row], Awaitable[Result]]
    rows_at_once: int


Hire = Callable[[Blueprint, int], AbstractContextManager[Crew]]  # is told how many rows are left


@contextmanager
def in_this_process(blueprint: Blueprint, _: int) -> Iterator[Crew]:
    with closing(Worker(blueprint)) as worker:
        yield Crew(worker.answer, rows_at_once(blueprint))


def run_job(source: Path, target: Path, blueprint: Blueprint, hire: Hire = in_this_process) -> Totals:
    if not source.is_file():
        cause = "it is read twice, so it must be a regular file" if source.exists() else "there is no such file"
        raise InputError(f"cannot read {source}: {cause}")
    check_output(target, [source])
    most_bytes = blueprint.settings.body_bytes
    with open_output(target) as output:
        total = output.expect(read_rows(source, most_bytes))
        kept = output.resume(blueprint.name)
        with (
            hire(blueprint, total - kept) if kept < total else nullcontext() as crew,
            closing(Progress(total, kept)) as progress,
        ):
            if crew:
                left = filter(output.lacks, read_rows(source, most_bytes))
                asyncio.run(_work(by_prefix(left), crew, output, progress))
        output.finish()
    return progress.totals


async def _work(rows: Iterator[Row], crew: Crew, output: Output, progress: Progress) -> None:
    async def one_at_a_time() -> None:
        for row in rows:
            result = malformed(row) if row.fault else await crew.answer(row)
            output.add(row, result.text)
            progress.count(result)

    await asyncio.gather(*(one_at_a_time() for _ in range(crew.rows_at_once)))
