"""The compile report: as data, as text and as a page."""
