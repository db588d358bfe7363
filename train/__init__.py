"""The training scripts, and the engine, losses and housekeeping that they share."""
