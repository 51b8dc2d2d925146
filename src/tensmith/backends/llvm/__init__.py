"""Loop IR to LLVM text to object code."""
