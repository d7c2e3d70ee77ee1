"""What the earlier traces of a call have learnt: which lists, dicts and sets must be kept in memory
as the function runs, what they hold, and which functions call themselves.

A container is Python's own, and known to the trace, unless its site says otherwise. A site is the
place in the code that makes it, with all the calls that lead there.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from opsmith.errors import NeedsProcedure, NeedsRuntime
from opsmith.frontend import frames


@dataclass(eq=False)
class Site:
    is_wanted: bool = False  # in memory
    is_barred: bool = False  # from that, since it holds what no memory can
    cls: Any = list  # that Python gets. A subclass also gets what it has `described` of the items.
    item: Any = None  # the type of its items, as heap.py has it
    is_declared: bool = False  # that type, to which items are then cast
    is_boxed: bool = False  # its numbers are Python's, to all but a dialect
    joined: "Site | None" = None  # that speaks for it, since one variable may hold either

    @property
    def root(self) -> "Site":
        return self.joined.root if self.joined else self


@dataclass
class Lessons:
    sites: dict[Any, Site] = field(default_factory=dict)
    recursive: dict[CodeType, bool] = field(default_factory=dict)  # whether it can be a subroutine
    is_stale: bool = False  # the trace at hand has relied on something that no longer holds
    refusal: Exception | None = None  # that first barred a site

    def site_here(self, *more: Any) -> Site:
        traced = filter(frames.is_traced, frames.outwards(sys._getframe()))
        return self.sites.setdefault((*more, *((x.f_code, x.f_lasti) for x in traced)), Site())

    @property
    def are_applied(self) -> bool:
        return bool(self.recursive) or any(x.is_wanted or x.is_barred for x in self.sites.values())

    def learn(self, error: Exception | None) -> bool:
        """From how a trace ended. Gives whether another would differ."""
        is_new, self.is_stale = self.is_stale, False
        if isinstance(error, WantsMemory) and not error.site.is_wanted:
            error.site.is_wanted = is_new = True
        elif isinstance(error, Unstorable) and error.site and not is_new:
            sites = [
                x for x in self.sites.values() if x.root is error.site.root and not x.is_declared
            ]
            for site in sites:
                is_new |= not site.is_barred
                site.is_barred, site.is_wanted = True, False
            self.refusal = self.refusal or error
        return is_new


class WantsMemory(NeedsRuntime):
    """Whoever catches it may still find a way for Python's own container."""

    site: Site


class Unstorable(NeedsProcedure):
    """An item that no memory can hold, or not beside the others."""

    site: Site | None = None  # of the container


def wanting(site: Site | None, error: NeedsProcedure) -> NeedsProcedure:
    """For an error that a container from this site would not meet, if it were in memory."""
    if not site or site.is_barred or isinstance(error, NeedsRuntime):
        return error
    own = WantsMemory(*error.args)
    own.site = site
    return own


@contextmanager
def or_in_memory(site: Site | None) -> Iterator[None]:
    try:
        yield
    except NeedsProcedure as error:
        raise wanting(site, error) from None
