"""What every layer uses, and what talks to no server: errors, findings, waiting, and the two state machines."""
