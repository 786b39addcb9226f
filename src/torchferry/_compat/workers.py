"""The queue on which a DataLoader worker sends its batches."""

import inspect
from multiprocessing.queues import Queue
from typing import Any


def result_queue() -> "Queue[Any] | None":
    """That queue, if this thread runs the worker's loop. torchdata's loop has the same names."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_worker_loop":
        frame = frame.f_back
    queue = None if frame is None else frame.f_locals.get("data_queue")
    return queue if isinstance(queue, Queue) else None  # A worker that is a thread sends nothing.
