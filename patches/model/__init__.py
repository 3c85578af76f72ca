"""Turns a user's model into one that the engine can run, and notices when it changes."""
