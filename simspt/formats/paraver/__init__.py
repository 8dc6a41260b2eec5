"""Paraver traces, as Extrae and the Paraver cutter write them."""
