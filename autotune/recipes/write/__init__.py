"""Give an owner's file back with a few words changed."""
