"""Tells which ops a call reaches."""

from torch.profiler import ProfilerActivity, profile


def ours_in(function):
    """The names of those that are the library's."""
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        function()
    names = (event.name.partition("::") for event in recorded.events())
    return {name for space, _, name in names if space == "opforge_ops"}
