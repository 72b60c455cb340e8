"""The commands behind the docs' figures. Run `python -m benchmarks --help` from the repository's root."""
