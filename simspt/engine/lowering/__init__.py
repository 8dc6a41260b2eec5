"""From a graph and a machine to a network of tasks. All knowledge of MPI ends here."""
