"""Runs converted code on traced values, to record a program and the guards under which it is right."""
