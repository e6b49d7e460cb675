"""Speed, checks and suites, over HTTP."""
