"""The thread pool and the VM loop, written in loop IR."""
