"""Report from inside a method to the test, through a file in the working directory."""

import json
from functools import wraps


def record_value(name, value=None):
    with open("records.jsonl", "a") as file:
        print(json.dumps([name, value]), file=file)


def record_calls(hook):
    """Record each call under `Class.hook`.

    No method here calls its own recorded hooks, so a record proves that lifelane made the call.
    """

    @wraps(hook)
    def call_hook(*args, **kwargs):
        record_value(hook.__qualname__)
        return hook(*args, **kwargs)

    return call_hook
