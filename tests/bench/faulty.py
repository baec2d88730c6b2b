"""Jobs for workers, which must be able to import them."""

import os
import signal
import time


def misbehave(job):
    if job == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if job == "hang":
        time.sleep(600)
    if job == "raise":
        raise ValueError("as asked")
    return job.upper()
