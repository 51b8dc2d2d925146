"""The CPUs that have names."""

from tensmith.backends.cpu.isa import instruction_sets

TARGETS = [target for isa in instruction_sets().values() for target in isa.targets]
