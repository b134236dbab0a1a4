"""The kinds of drafter that are trained, one file each."""
