"""The `.tsp` file: a model as plain data, how it is written and checked, and how a loaded one is called."""
