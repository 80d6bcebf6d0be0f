"""One run of `train` or `test`: its checks, data loading, resuming, logging and failures."""
