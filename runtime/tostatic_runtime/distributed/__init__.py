"""Several processes under MPI: collectives, replicated parameters and distributed tensors."""
