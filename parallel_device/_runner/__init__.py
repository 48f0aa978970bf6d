"""Running other people's programs unedited, comparing them with NumPy, and reporting where their time goes."""
