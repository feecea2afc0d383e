"""Tables and figures over the runs of a store."""
