"""One rule for each known cause of a slow or wrong server. No I/O."""
