from draftloop.data.retention import Failures, Sweep


def trim(traffic, settings):
    """Apply retention to one route's traffic alone."""
    failures = Failures()
    Sweep(traffic.folder.parent.parent, settings, failures).run([traffic.folder])
    failures.check()
