"""One reader per way in which a data set is distributed."""
