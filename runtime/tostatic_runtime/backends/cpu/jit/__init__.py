"""Compiles modules to machine code, keeps that on disk, and links it into this process."""
