"""The end of what a runner has printed, which outlives its crash. Imports no torch."""

import fcntl
import io
import os
import re

from kernelbench_env.submission import SUBMISSION_FILE

READ_BYTES, MOST_BYTES = 1 << 14, 1 << 20
SHOWN_LINES, SHOWN_CHARS = 6, 500
_CRASH = "Fatal Python error: "  # after which `faulthandler` lists the frames
_FRAME = re.compile(rf'{re.escape(SUBMISSION_FILE)}", line (\d{{1,7}}) in (\S{{1,80}})')
_FOLDERS = re.compile(r"(?<![\w.])/(?:[\w.+@-]+/)+")


class Printed:
    def __init__(self) -> None:
        self._file = io.FileIO(os.memfd_create("printed"))
        fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_APPEND)
        self.descriptor = self._file.fileno()
        self._tail = b""

    def read(self) -> None:
        """To be called now and then, so that endless printing takes little memory."""
        if not self._file.closed and (size := os.fstat(self.descriptor).st_size):
            self._tail = os.pread(self.descriptor, READ_BYTES, max(0, size - READ_BYTES))
            if size > MOST_BYTES:
                os.ftruncate(self.descriptor, 0)

    def close(self) -> None:
        self.read()
        self._file.close()

    def last_words(self, code: str) -> str:
        """For the feedback on a failure: the line at which it crashed, if it did, and what it last printed."""
        self.read()
        printed, _, frames = self._tail.decode(errors="replace").partition(_CRASH)
        words, lines = "", code.split("\n")
        if (frame := _FRAME.search(frames)) and 0 < int(frame[1]) <= len(lines):
            words = f"\nAt line {frame[1]}, in {frame[2]}: {lines[int(frame[1]) - 1].strip()[:200]}"
        if last := "\n".join(_FOLDERS.sub("", printed).strip().splitlines()[-SHOWN_LINES:]):
            words += f"\nIt last printed:\n{last[-SHOWN_CHARS:]}"
        return words
