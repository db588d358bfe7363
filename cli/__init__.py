"""The `llamaloop` command: parsing and printing only."""
