"""The methods that sparsify during a training from scratch, with which the paper compares BIMP.

`masked.py` has GMP, DPF and DNW, `decayed.py` has GSM and LC, and `learned.py` has STR, CS and DST.
RigL and SET in `rewiring.py`, and PruneAtInit in `at_init.py`, are sparse from the first step.
"""
