"""From a graph and a machine to a DAG of tasks. All knowledge of MPI ends here."""
