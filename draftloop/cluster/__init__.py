"""Starting or joining Ray, resources, placement and remote calls."""
