"""What runs show: the summary of one, and tables and figures of many."""
