"""What people look at: the HTML report, plots, and tables in a notebook."""
