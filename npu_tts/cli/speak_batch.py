"""The work of `npu-tts speak --input-file`. The list of lines is kept on disk, so memory does not grow with it."""

import gc
import logging
import os
import re
import sqlite3
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from npu_tts.cli import speak_lines
from npu_tts.cli.speak_files import Files, Task, check_writable
from npu_tts.cli.speaking import pace
from npu_tts.engine import Speech, Synthesizer
from npu_tts.engine.dictionary import open_dictionary
from npu_tts.engine.stream import capped
from npu_tts.engine.subtitles import KINDS
from npu_tts.engine.synthesizer import TRIAL_TEXT
from npu_tts.engine.textfile import each_line
from npu_tts.errors import InputError, NpuTtsError, SynthesisError
from npu_tts.models import Request
from npu_tts.models.output import CONTAINERS

logger = logging.getLogger(__name__)

_NUMBERED = re.compile(rf"\d{{4,}}\.(?:{'|'.join(CONTAINERS)})")
_FAILURES_NAMED = 20
_LINES_PER_COLLECTION = 5000  # only a full collection empties Python's free lists, which gain 200 bytes a line
_TABLES = """
    CREATE TABLE lines (number INTEGER PRIMARY KEY, line TEXT);
    CREATE TABLE names (name TEXT PRIMARY KEY, number INTEGER);
    CREATE TABLE clips (path BLOB PRIMARY KEY);
    CREATE TABLE tasks (number INTEGER PRIMARY KEY, place INTEGER, to_do INTEGER);
"""


class Batch:
    """Each text is written as soon as it is whole, so a failure or a kill loses nothing that is finished.

    A line that fails is reported, and the others go on. Leaving the `with` block raises an error if any has failed.
    """

    def __init__(self, settings: dict[str, Any], folder: Path, subtitles: Path | None, files: Files) -> None:
        self._subtitles = subtitles and str(subtitles).lower().lstrip(".")
        if self._subtitles not in (None, *KINDS):
            raise InputError("With --input-file each line gets its own subtitles. Give --subtitles srt or vtt.")
        if folder.exists() and not folder.is_dir():
            raise InputError(f"-o needs a folder here, and {folder} is not one.")
        check_writable(folder)
        self._settings, self._folder, self._files = settings, folder, files
        self.trial: Request | None = Request.of(TRIAL_TEXT, **settings)
        self._dictionary = open_dictionary(settings.get("dictionary"))
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._db = sqlite3.connect("")  # a temporary file
        self._db.executescript(_TABLES)
        self.count = self._characters = 0  # that are still to be spoken
        self._total = self._failures = 0
        self._first_failures: list[int] = []
        self._all_bad_input = True

    def __enter__(self) -> "Batch":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._db.close()
        if self._failures and not error:
            numbers = ", ".join(map(str, sorted(self._first_failures))) + ", ..." * (self._failures > _FAILURES_NAMED)
            raise (InputError if self._all_bad_input else SynthesisError)(
                f"{self._failures} of {self._total} texts failed (line {numbers})."
                + f" The others are in {self._folder}." * (self._failures < self._total)
            )

    def read(self, path: Path, encoding: str | None) -> None:
        """Finished files are listed on stdout now, so that a resumed job prints the same paths as a whole one."""
        self._total = self._db.executemany("INSERT INTO lines VALUES (?, ?)", each_line(path, encoding)).rowcount
        (first,) = self._db.execute("SELECT line FROM lines LIMIT 1").fetchone()
        self._source = path if speak_lines.is_json_lines(path, first) else None
        for place, (number, line) in enumerate(self._db.execute("SELECT number, line FROM lines"), 1):
            try:
                self._list(number, place, self._task(place, line))
            except InputError as error:
                self._console.print(f"Line {number} of {path}: {self._failed(number, error)}")
        self._check_other_files()
        finished = 0
        for number, task in self._tasks():
            if self._is_finished(task):
                self._db.execute("UPDATE tasks SET to_do = 0 WHERE number = ?", (number,))
                self._print(task)
                finished += 1
            else:
                self.count, self._characters = self.count + 1, self._characters + len(task.text)
        if finished:
            logger.info("Skipping %d of %d texts, which an earlier run of this job finished.", finished, self._total)
        if self._source:
            self.trial = None  # the flags alone may not make a whole request

    def _task(self, place: int, line: str) -> Task:
        """The n-th text belongs in n.wav, unless it has an id."""
        name, text, settings = None, line, self._settings
        if self._source:
            name, text, settings = speak_lines.parse(line, self._source.parent, settings)
        name = name or f"{place:0{max(4, len(str(self._total)))}}"
        if settings.get("dictionary") is not self._settings.get("dictionary") and self._dictionary.words:
            settings = settings | {"dictionary": self._dictionary | open_dictionary(settings["dictionary"])}
        suffix = format if (format := settings.get("format")) in CONTAINERS else "wav"  # a raw file holds no stamp
        subtitles = self._folder / f"{name}.{self._subtitles}" if self._subtitles else None
        return Task(text, settings, self._folder / f"{name}.{suffix}", subtitles)

    def _list(self, number: int, place: int, task: Task) -> None:
        assert task.audio
        name = task.audio.stem.casefold()  # some file systems ignore case
        if taken := self._db.execute("SELECT number FROM names WHERE name = ?", (name,)).fetchone():
            raise InputError(
                f"Its file would be named {task.audio.stem!r}, like that of line {taken[0]}. Change the id."
            )
        self._db.execute("INSERT INTO names VALUES (?, ?)", (name, number))
        if clip := task.settings.get("ref_audio"):
            self._db.execute("INSERT OR IGNORE INTO clips VALUES (?)", (bytes(clip.resolve()),))
        open_dictionary(Request.of(task.text, **task.settings).dictionary)
        self._db.execute("INSERT INTO tasks VALUES (?, ?, 1)", (number, place))

    def _check_other_files(self) -> None:
        """Other numbered files could be mistaken for this job's. A line that is now broken may have made one."""
        others, first = 0, ""
        for entry in os.scandir(self._folder) if self._folder.exists() and not self._failures else ():
            query, stem = "SELECT 1 FROM names WHERE name = ?", entry.name.partition(".")[0]
            if _NUMBERED.fullmatch(entry.name) and not self._db.execute(query, (stem,)).fetchone():
                others, first = others + 1, min(first or entry.path, entry.path)
        if others and not self._files.force:
            raise InputError(f"{first} is from other work. Name a new folder, or give --force to write there.")
        if others:
            logger.warning("%d numbered files of other work stay, from %s on.", others, first)

    def _is_finished(self, task: Task) -> bool:
        assert task.audio
        if self._files.is_done(task):
            return True
        if self._db.execute("SELECT 1 FROM clips WHERE path = ?", (bytes(task.audio.resolve()),)).fetchone():
            raise InputError(f"That would overwrite {task.audio}, but a line's reference audio is never overwritten.")
        return False

    def _tasks(self) -> Iterator[tuple[int, Task]]:
        query = "SELECT number, place, line FROM tasks JOIN lines USING (number) WHERE to_do ORDER BY number"
        return ((number, self._task(place, line)) for number, place, line in self._db.execute(query))

    def speak(self, synthesizer: Synthesizer) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        running: dict[int, tuple[int, Task]] = {}

        def requests() -> Iterator[Request]:
            for index, (number, task) in enumerate(self._tasks()):
                running[index] = number, task
                yield Request.of(task.text, **task.settings)

        started, seconds, characters = time.perf_counter(), 0.0, 0
        console, columns = self._console, (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(
            *columns, console=console, redirect_stdout=sys.stdout.isatty(), disable=not console.is_terminal
        ) as bar:
            progress = bar.add_task("Speaking", total=self.count)
            for done, (index, result) in enumerate(synthesizer.as_completed(requests()), 1):
                number, task = running.pop(index)
                outcome = self._save(number, task, result)
                seconds += result.seconds if isinstance(result, Speech) else 0
                characters += len(task.text)
                left = (time.perf_counter() - started) * (self._characters / characters - 1)
                console.print(f"[{done}/{self.count}] line {number}: {outcome} ({timedelta(seconds=round(left))} left)")
                bar.advance(progress)
                if not done % _LINES_PER_COLLECTION:
                    gc.collect()
        if seconds:
            logger.info("%s", pace(seconds, started))

    def _save(self, number: int, task: Task, result: Speech | NpuTtsError) -> str:
        """Returns the outcome in words."""
        assert task.audio
        if isinstance(result, NpuTtsError):
            stale = f" {task.audio} is from an earlier run." * task.audio.exists()
            return f"failed: {self._failed(number, result)}{stale}"
        self._files.write(task, result.audio, result.sample_rate, result.segments)
        self._print(task)
        note = f". {capped(result.frames)}" * (result.finish == "max_frames")
        return f"{result.seconds:.2f} s, seed {result.seed}{note}"

    def _failed(self, number: int, error: NpuTtsError) -> NpuTtsError:
        self._failures += 1
        self._first_failures += [number] * (self._failures <= _FAILURES_NAMED)
        self._all_bad_input = self._all_bad_input and isinstance(error, InputError)
        return error

    def _print(self, task: Task) -> None:
        sys.stdout.write("".join(f"{path}\n" for path in (task.audio, task.subtitles) if path))
        sys.stdout.flush()
