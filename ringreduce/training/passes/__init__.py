"""Averaging for a framework that adds up gradients on the parameters, where the program can see and
change them between backward passes. docs/architecture.md gives the rules that hold here.

A set of parameters is an integer with a bit for each, which is quick to combine and small to send.
"""
