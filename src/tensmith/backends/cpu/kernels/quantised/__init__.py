"""Products with a weight that stays quantised, or in 16 bits, in memory."""
