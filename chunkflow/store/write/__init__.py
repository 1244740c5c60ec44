"""Making a store, and adding to one."""
