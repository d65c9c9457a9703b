"""The report as a page and as a picture. docs/using/reports.md describes both."""
