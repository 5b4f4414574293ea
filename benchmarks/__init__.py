"""Speed, memory and accuracy against reference libraries. Run `python -m benchmarks --help`."""
