"""The report as a page and as a picture. docs/reports.md describes both."""
