"""The canary and rollback: a pure policy, its controller, triggers and statistics."""
