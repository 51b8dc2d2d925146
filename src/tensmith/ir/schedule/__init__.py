"""Turns index formulas into loops: schedules say which loops, and lanes say how they use vectors."""
