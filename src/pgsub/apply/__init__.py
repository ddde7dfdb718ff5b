"""The engine that both kinds of worker apply changes with: read, decode, batch, write."""
