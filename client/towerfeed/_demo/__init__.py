"""`towerfeed demo`."""
