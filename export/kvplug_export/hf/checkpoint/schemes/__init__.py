"""A reader for each format of quantised checkpoint."""
