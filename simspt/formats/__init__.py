"""Readers and writers of other tools' files, behind one registry."""
