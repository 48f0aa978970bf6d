"""The collectives: their arithmetic, their adjoints, and how their data moves."""
