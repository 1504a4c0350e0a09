"""The rules of recipe format 1, where they differ from today's. Stored runs resume by them, so they must not change."""
