"""The owner's own traffic: a proxy that records it, the file that holds it, and the sample that a study replays."""
