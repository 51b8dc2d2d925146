"""The operator library, a file for each family. An operator is an index formula or a composition."""
