"""The intermediate representation: array metadata, instructions and programs, as immutable data."""
