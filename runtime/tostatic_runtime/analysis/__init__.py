"""Analyses: questions about a program that transforms, passes and back ends share. None of them changes it."""
