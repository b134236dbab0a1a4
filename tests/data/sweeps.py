from draftloop.data.retention import Failures, Sweep
from draftloop.pipelines import retention


def trim(traffic, settings):
    """Apply retention to one route's traffic alone."""
    failures = Failures()
    Sweep(traffic.folder.parent.parent, settings, failures).run([traffic.folder])
    failures.check()


def sweep(config):
    retention.sweep(config.locations, config.capture, config.target)
