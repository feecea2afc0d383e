"""Once-for-Both (Ye et al., CVPR 2024): searching a vision transformer's widths in one stage."""
