"""Measurements of towerfeed alone. Each module is a program that prints a line of JSON."""
