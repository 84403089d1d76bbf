"""What is asked of the machine and of Python: files, programs, tasks, optional packages and devices."""
