"""Running a recording on the devices, as one step."""
