"""Speed, memory and start-up figures. `python -m benchmarks --help` says how to take them."""
