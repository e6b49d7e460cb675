"""What a running server shows of itself, gathered for the rules in `autotune.diagnosis`. Nothing is restarted."""
