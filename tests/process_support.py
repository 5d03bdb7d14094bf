"""Run a stage script in a process that a test can kill, without importing torch again."""

import multiprocessing
import os
import resource
import runpy
import sys

import torch

FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(["lifelane.pipeline.train", "lifelane.pipeline.evaluate"])


def _run_stage(stage, output, max_file_size):
    sys.stdout = sys.stderr = os.fdopen(os.dup(output.fileno()), "w", buffering=1)
    if max_file_size:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
    torch.set_num_threads(1)
    runpy.run_path(f"stages/{stage}.py", run_name="__main__")


class StageProcess(FORK_SERVER.Process):
    """A running stage in the working directory. A write beyond `max_file_size` bytes fails.

    Attributes:
        output: Its standard output and standard error, as a text file.
    """

    def __init__(self, stage, max_file_size=None):
        reader, writer = FORK_SERVER.Pipe(duplex=False)
        super().__init__(target=_run_stage, args=(stage, writer, max_file_size))
        with reader, writer:
            self.start()
            self.output = os.fdopen(os.dup(reader.fileno()))

    def read_until_exit(self):
        """Wait for the process, and return its remaining output."""
        with self.output:
            text = self.output.read()
        self.join()
        return text
