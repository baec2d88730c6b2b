"""Jobs for workers, which must be able to import them."""

import os
import signal
import time
from pathlib import Path

import torch


def misbehave(job):
    if job == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if job == "hang":
        time.sleep(600)
    if job == "loop":
        while True:
            time.sleep(0.1)
            time.sleep(0.1)
            time.sleep(0.1)
    if job == "threads":
        return torch.get_num_threads()
    if isinstance(job, Path):
        job.write_text(str(os.getpid()))
        time.sleep(600)
    if job == "raise":
        raise ValueError("as asked")
    return job.upper()
