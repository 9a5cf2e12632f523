"""With this folder on PYTHONPATH, a process gets the GPUs of $SIMULATED_GPUS, and a worker the fault of $PLANT."""

import os

if "SIMULATED_GPUS" in os.environ:
    from support import cuda

    cuda.install()

if "LOCAL_RANK" in os.environ and "PLANT" in os.environ:
    from support import planting

    name, *arguments = os.environ["PLANT"].split()
    getattr(planting, name)(*(int(each) if each.isdecimal() else each for each in arguments))
