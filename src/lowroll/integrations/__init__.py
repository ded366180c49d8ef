"""Plugins for other projects. Each module imports its project, and nothing else here does."""
