"""The methods that sparsify during a training from scratch, with which the paper compares BIMP.

`masked.py` has GMP, DPF and DNW, `decayed.py` has GSM and LC, and `learned.py` has STR, CS and DST.
"""
