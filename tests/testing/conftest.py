collect_ignore = ["triton_kernel.py"]  # It needs Triton, and runs in a process of its own.
