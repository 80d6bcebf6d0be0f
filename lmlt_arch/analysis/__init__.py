"""Benchmarks, profiles, attribution maps and figures."""
