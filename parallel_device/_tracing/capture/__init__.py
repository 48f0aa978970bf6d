"""Running a function's Python once, and recording its ops."""
