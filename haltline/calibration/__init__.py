"""Offline work: prompt files, collection, judges, fitting, statistics and the audit."""
