"""Sends what a job writes to the console and, if asked, to a file for each rank."""

import os
from pathlib import Path

from ringreduce.launch.errors import LaunchError
from ringreduce.launch.request.options import LaunchOptions
from ringreduce.launch.supervise.console import open_outputs

_NAMES = ("stdout", "stderr")


class Output:
    def __init__(self, options: LaunchOptions, ranks: int, goes_on: bool = False) -> None:
        """If it `goes_on` from an attempt that has failed, the files keep what they have."""
        self._options = options
        self._ranks = ranks
        self._streams = open_outputs()
        self._folder = Path(options.output_folder) if options.output_folder else None
        # Output waits here until the next flush, since a large job has too many files to keep open.
        self._unsaved: dict[tuple[int, bool], bytearray] = {}
        try:
            for rank in range(ranks if self._folder else 0):
                self._file(rank, False).parent.mkdir(parents=True, exist_ok=True)
                for is_stderr in (False, True):
                    self._file(rank, is_stderr).open("ab" if goes_on else "wb").close()
        except OSError as error:
            raise LaunchError(
                f"cannot write {error.filename}: {error.strerror}. Choose another output folder."
            ) from None

    def from_rank(self, rank: int, is_stderr: bool, data: bytes) -> None:
        tag = self._options.tag_of(rank, self._ranks)
        self._streams[is_stderr].write((rank, is_stderr), tag, data)
        if self._folder:
            self._unsaved.setdefault((rank, is_stderr), bytearray()).extend(data)

    def from_launcher(self, data: bytes) -> None:
        self._streams[True].write("mpiexec", b"", data)

    def say(self, text: str) -> None:
        self._streams[True].write("ringrun", b"", os.fsencode(f"ringrun: {text}\n"))

    def outlast_the_console(self) -> None:
        """Ctrl-C also ends a `tee` that reads our output, and that must not cost a checkpoint."""
        for stream in self._streams:
            stream.may_break = True

    def flush(self) -> None:
        unsaved, self._unsaved = self._unsaved, {}
        try:
            for source, data in unsaved.items():
                self._file(*source).parent.mkdir(exist_ok=True)  # A worker may have been added.
                with self._file(*source).open("ab") as file:
                    file.write(data)
        except OSError as error:  # A log file is not worth losing the job for.
            self.say(f"the files in {self._folder} end here: {error.strerror}")
            self._folder = None
        for stream in self._streams:
            stream.flush()

    def close(self) -> None:
        self.flush()
        for stream in self._streams:
            stream.end_lines()

    def _file(self, rank: int, is_stderr: bool) -> Path:
        assert self._folder
        return self._folder / f"rank.{rank:0{len(str(self._ranks - 1))}}" / _NAMES[is_stderr]
