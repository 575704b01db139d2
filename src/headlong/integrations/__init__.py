"""Adapters that put Headlong under other libraries. Importing one patches nothing."""
