"""The HTML report, charts and tables, all derived from a study's records."""
