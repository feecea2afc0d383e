"""Post-training quantization (Hubara, Nahshan, Hanani, Banner and Soudry, arXiv 2006.10518)."""
