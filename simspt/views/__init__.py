"""What people look at: terminal text, plots, notebook tables and the HTML report."""
