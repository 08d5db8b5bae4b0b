"""The format's version, and what the loader refuses past. `docs/format.md` states each."""

FORMAT = "tostatic"
VERSION = 2

MOST_OPS = 250_000  # in all the programs of a file
MOST_FUNCTIONS = 1000  # of one program
MOST_NESTING = 100  # of blocks, and of containers
MOST_PARTS = 5_000_000  # of one argument or result
MOST_INDEX_BYTES = 64 * 2**20
MOST_EXPANSION = 100  # unpacked size against the size of the file, beyond the first `FREE_BYTES`
FREE_BYTES = 2**20
MOST_AXES = 64
MOST_ELEMENTS = 2**40  # of an array whose sizes are fixed
REBUILDS_PER_OP = 250  # a loop's body is built again until its types are stable, so nested loops multiply the work
