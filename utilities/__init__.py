"""Parts that know nothing of a particular method or architecture."""
