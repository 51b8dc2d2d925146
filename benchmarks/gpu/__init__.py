"""`make gpu-check`: all that a machine with a real GPU should try."""
