"""One boot from start to record: what is probed, in what order, and for how long."""
