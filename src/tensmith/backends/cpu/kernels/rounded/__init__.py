"""Float32 products whose operands are rounded to integers, for `precision="fast"` and `"int8"`."""
