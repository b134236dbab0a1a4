"""The drafter interface, and one file per kind."""
