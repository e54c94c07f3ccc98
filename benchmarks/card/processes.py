"""Child processes with time limits. Each leads a process group, so that stopping it stops its compilers too."""

import contextlib
import importlib
import multiprocessing
import os
import signal
import subprocess
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.card.session import ROOT, Session, append
from benchmarks.refusal import describe_refusal


class Finished(NamedTuple):
    status: int | None
    """None if time ran out."""
    output: str

    def describe(self) -> str:
        last_line = self.output.strip().rpartition("\n")[2]
        outcome = {None: "out of time", 0: "ok"}.get(self.status, f"status {self.status}")
        return f"{outcome}; {last_line[:200]}" if last_line else outcome


def _stop_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def run_all(session: Session, commands: Sequence[Sequence[str]], **environment: str) -> list[Finished]:
    """Runs commands side by side until the part's time is up, and logs their output."""
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(_started(command, environment)) for command in commands]
        finished = []
        for command, (process, output) in zip(commands, started, strict=True):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(session.seconds_left())
            finished.append(Finished(process.returncode, output.read_text(errors="replace")))
            append(session.log, f"$ {' '.join(command)}\n{finished[-1].output}")
        return finished


@contextlib.contextmanager
def _started(command: Sequence[str], environment: dict[str, str]) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    with (
        tempfile.NamedTemporaryFile() as output,
        subprocess.Popen(
            command, cwd=ROOT, env=os.environ | environment, stdout=output, stderr=output, process_group=0
        ) as process,
    ):
        try:
            yield process, Path(output.name)
        finally:
            _stop_group(process.pid)


class WorkerError(Exception):
    """A call raised, crashed or ran out of time."""


def attempt(session: Session, name: str, seconds: float, part: Callable[..., None], *arguments: object) -> bool:
    """Runs `part(session, *arguments)` with a time limit, and records it as failed if a child process lets it down."""
    session.begin(name, seconds)
    try:
        part(session, *arguments)
    except (OSError, WorkerError) as error:
        session.record(name, str(error), failed=True)
        return False
    return True


class Worker:
    """Calls one module's functions in a child process, which is replaced after any failure."""

    def __init__(self, module: str, log: Path) -> None:
        self.module, self.log = module, log
        self._child: tuple[BaseProcess, Connection] | None = None

    def call(self, seconds: float, function: str, *arguments: Any) -> Any:
        if seconds <= 0:
            raise WorkerError("the part's time was up")
        _, pipe = self._child = self._child or self._start()
        try:
            pipe.send((function, arguments))
            problem, result = pipe.recv() if pipe.poll(seconds) else (f"stopped after {seconds:.0f} s", None)
        except (EOFError, ConnectionError):
            problem = "its process died"
        if problem:
            self.close()
            raise WorkerError(problem)
        return result

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(self.module, theirs, self.log))
        process.start()
        theirs.close()
        return process, ours

    def close(self) -> None:
        if self._child:
            (process, pipe), self._child = self._child, None
            assert process.pid is not None
            _stop_group(process.pid)
            process.kill()  # It may not have made its group yet.
            process.join()
            pipe.close()


def _serve(module: str, pipe: Connection, log: Path) -> None:
    os.setpgid(0, 0)
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((None, getattr(importlib.import_module(module), function)(*arguments)))
        except Exception as error:
            traceback.print_exc()
            pipe.send((describe_refusal(error), None))
