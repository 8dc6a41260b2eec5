"""What every layer uses. Nothing here knows about runs or machines."""
