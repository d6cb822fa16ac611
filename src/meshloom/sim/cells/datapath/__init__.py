"""The compiled loop that evaluates cells. It has a folder to itself, as a change to any file here recompiles it."""
