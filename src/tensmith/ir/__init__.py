"""The intermediate representations: expressions, loops, schedules and graphs."""
