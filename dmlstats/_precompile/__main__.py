"""Run a workload for each input line "name dtype frame|all", and reply with an empty line.

The process exits at the end of its input, even during a workload, so it never outlives its parent.
"""

import os
import sys
import warnings
from contextlib import redirect_stdout
from queue import SimpleQueue
from threading import Thread

from dmlstats import set_num_threads


def read_commands(commands: SimpleQueue[str]) -> None:
    # Unbuffered, since the interpreter aborts at exit if a thread holds the lock of `sys.stdin`.
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stream:
        for line in stream:
            commands.put(line.decode())
    os._exit(0)


if __name__ == "__main__":
    commands = SimpleQueue[str]()
    Thread(target=read_commands, args=[commands], daemon=True).start()
    from dmlstats._precompile.workloads import run_workload
    from dmlstats.devices.cpu.codegen.lazy_binding import compile_referenced_subroutines

    warnings.simplefilter("ignore")  # The fits end before they converge.
    set_num_threads(1)
    while True:
        name, dtype, inputs = commands.get().split()
        with redirect_stdout(sys.stderr):
            run_workload(name, dtype, covers_all_inputs=inputs == "all")
            if inputs == "all":
                compile_referenced_subroutines()
        print(flush=True)
