"""The compile report: as data, as text, as advice and as a page."""
