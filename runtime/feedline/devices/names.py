"""Device names in TensorFlow's form."""

import re


def host_device(job: str, task: int) -> str:
    """The name of a host's CPU. Characters that the form reserves become underscores."""
    return f"/job:{re.sub(r'[^A-Za-z0-9_.-]', '_', job)}/replica:0/task:{task}/device:CPU:0"
