"""With this folder on PYTHONPATH, each worker calls the function of support.planting that $PLANT names."""

import os

if "LOCAL_RANK" in os.environ:
    from support import planting

    name, *arguments = os.environ["PLANT"].split()
    getattr(planting, name)(*map(int, arguments))
