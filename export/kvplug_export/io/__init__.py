"""Reading the files that come with a model."""
