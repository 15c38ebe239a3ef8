"""The server's side of a round: every decision of a run."""
