"""`compress`: a search, among ordinary runs, for the best file within a loss and a time.

`search.py` is the loop. In it, `propose.py` picks the next candidate, `make.py` turns it into runs
and a file, `score.py` compares that with the source, and `choose.py` tests the finalists and picks
the winner. `trials.py` has the records that they pass on. `report.py` gathers the result, and
`display.py` shows it.
"""
