"""Running steps on one slot: grouping them into plans, and executing those block by block or compiled."""
