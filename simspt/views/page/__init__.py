"""The parts of the HTML report. Its template, style and scripts are in assets/."""
