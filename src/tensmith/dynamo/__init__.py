"""The backend behind `torch.compile(module, backend="tensmith")`, which finds it by an entry point."""
