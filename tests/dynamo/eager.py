"""Compares `torch.compile` with eager PyTorch."""

import copy

import torch


def compiled(function, dynamic=None, **options):
    """Unless the options say otherwise, it is an error for anything to be left to PyTorch."""
    return torch.compile(
        function, backend="tensmith", dynamic=dynamic, options={"fallback": False, **options}
    )


def assert_matches(function, *samples, **options):
    """In results, their strides, and what becomes of the inputs. Both sides start from one seed."""
    sides = compiled(function, **options), function
    for inputs in samples:
        outcomes = []
        for side, own in zip(sides, (copy.deepcopy(inputs), copy.deepcopy(inputs))):
            torch.manual_seed(1)
            outcomes.append((side(*own), own, torch.get_rng_state()))
        torch.testing.assert_close(*outcomes, check_stride=True)
