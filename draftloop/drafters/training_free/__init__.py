"""The kinds of drafter that need no training, one file each."""
