"""Checkpointing: keeps the residuals of a loop within a budget, by running parts of the loop again."""
