"""From a name to records, and from a record to a conversation."""
