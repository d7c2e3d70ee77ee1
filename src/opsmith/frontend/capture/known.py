"""The table of the classes and callables that a body may use, and how each is handled.

A Python function that is not listed is traced, and so are the methods of a class that is not. Any
other callable is refused. This has Python's own. known_libraries.py and `frameworks/` add the rest.
"""

import abc
import bisect
import builtins
import cmath
import collections
import contextvars
import copy
import functools
import heapq
import itertools
import math
import operator
import threading
import types
import typing
import warnings
import weakref
from functools import partial
from typing import Any

import numpy as np

from opsmith.frontend.array import python_numbers
from opsmith.frontend.capture import (
    attributes,
    callables,
    calls,
    containers,
    contexts,
    draws,
    growing,
    items,
    iteration,
    locks,
    lookups,
    managers,
    natives,
    numpy_rules,
    protocols,
    rules,
    text,
)
from opsmith.frontend.capture.containers import mover
from opsmith.frontend.capture.guards import ABSENT
from opsmith.frontend.capture.natives import as_it_is, pure, refused
from opsmith.frontend.capture.rules import on_numbers, rule
from opsmith.frontend.capture.table import (
    METHODS,
    Kind,
    classes,
    functions,
    instances,
    members,
)
from opsmith.frontend.staging import control, sequences
from opsmith.frontend.tracing.trace import Frozen

# Classes.

classes(Kind.CONSTANT, int, float, complex, bool, str, bytes, range, type(None), type(...))
classes(Kind.CONSTANT, type(NotImplemented), types.CodeType, types.UnionType, types.GenericAlias)
classes(Kind.CONSTANT, np.generic, np.dtype, subclasses=True)
classes(Kind.FIXED, operator.itemgetter, operator.attrgetter, operator.methodcaller, np.ufunc)
classes(Kind.FIXED, contextvars.ContextVar)
classes(Kind.FIXED, np.finfo, np.iinfo, *members(typing, "_Final TypeVar"), subclasses=True)
classes(Kind.FIXED, *map(type, members(np, "r_ c_ s_ mgrid ogrid")))
_VIEWS = [
    type(view(own))
    for own in (dict[Any, Any](), collections.OrderedDict[Any, Any]())
    for view in map(operator.methodcaller, ("keys", "values", "items"))
]
classes(
    Kind.CONTAINER, tuple, list, dict, set, frozenset, bytearray, types.MappingProxyType, *_VIEWS
)
classes(Kind.CONTAINER, collections.deque, collections.OrderedDict, collections.defaultdict)
classes(Kind.ARRAY, np.ndarray, np.memmap)
classes(Kind.LIBRARY, np.matrix, np.poly1d, subclasses=True)
classes(Kind.MODE, np.errstate, warnings.catch_warnings)
classes(Kind.LOCK, type(threading.Lock()), type(threading.RLock()))
classes(Kind.LOCK, threading.Semaphore, threading.BoundedSemaphore)
classes(Kind.OURS, Frozen, subclasses=True)

# Callables, by their class.

instances(callables.python_function, types.FunctionType)
instances(callables.construct, type)
instances(callables.bound_method, types.MethodType)
instances(callables.builtin, types.BuiltinFunctionType, types.MethodWrapperType)
instances(callables.native_method, *lookups.NATIVE_METHODS, types.ClassMethodDescriptorType)
instances(
    lambda own, args, kwargs: calls.call(lookups.field(own, "__func__"), *args, **kwargs),
    staticmethod,
)
instances(rules.recalled, weakref.ref)
instances(rules.of_partial, partial)
instances(rules.of_getter, operator.itemgetter, operator.attrgetter, operator.methodcaller)
instances(rules.recalled, type(functools.cache(id)))
instances(natives.ours, Frozen)
instances(lambda own, args, kwargs: calls.call(own.function, *args, **kwargs), natives.Callback)
instances(numpy_rules.ufunc, np.ufunc)
instances(numpy_rules.vectorized, np.vectorize)

# Methods and constructors.

for _kind in (Kind.CONSTANT, Kind.FIXED, Kind.MODE):
    METHODS[_kind] = METHODS[_kind, "__new__"] = pure
_METHODS: dict[Any, Any] = {
    Kind.CONTAINER: containers.method,
    Kind.ARRAY: numpy_rules.array_method,
    Kind.LIBRARY: numpy_rules.object_method,
    (Kind.LIBRARY, "__new__"): numpy_rules.of_scipy,
    Kind.RANDOM: draws.method,
    (Kind.RANDOM, "__new__"): draws.new_generator,
    Kind.LOCK: locks.method,
    (Kind.LOCK, "__new__"): pure,
    Kind.OURS: natives.ours,
    (Kind.OURS, "__new__"): natives.ours,
    BaseException: rules.of_exception,
    types.GeneratorType: rules.of_iterator,
    np.ufunc: numpy_rules.ufunc_method,
    (np.generic, "dump"): refused,
    (np.generic, "tofile"): refused,
    (type(np.mgrid), "__getitem__"): numpy_rules.grid,
    (type(np.ogrid), "__getitem__"): numpy_rules.grid,
    (type(np.s_), "__getitem__"): as_it_is,
    (tuple, "__new__"): mover(".I"),
    (frozenset, "__new__"): mover(".H"),
    (types.SimpleNamespace, "__init__"): as_it_is,
    (str, "join"): text.join,
    (str, "__mod__"): text.formatting,
    **{(str, name): text.template for name in ("format", "format_map")},
    (object, "__init__"): as_it_is,
    (object, "__getattribute__"): rule(attributes.search),
    (object, "__setattr__"): rule(attributes.store_plainly),
    (object, "__delattr__"): rule(lambda x, name: attributes.store_plainly(x, name, ABSENT)),
    (object, "__eq__"): rule(lambda a, b: protocols.identical(a, b) or NotImplemented),
    (object, "__hash__"): rule(rules.identity),
    (type, "__call__"): lambda _, args, kwargs: callables.instantiate(args[0], args[1:], kwargs),
    (type, "__getattribute__"): rule(attributes.search),
    (type, "__instancecheck__"): rule(
        lambda cls, x: cls in attributes.attribute(x, "__class__").__mro__
    ),
    (type, "__subclasscheck__"): pure,
    (type, "mro"): pure,
    (slice, "indices"): pure,
    (contextvars.ContextVar, "get"): rule(contexts.get),
    (contextvars.ContextVar, "set"): rule(contexts.set_),
    (contextvars.ContextVar, "reset"): rule(contexts.reset),
    (collections.defaultdict, "__missing__"): containers.missing,
    (list, "sort"): containers.sort,
}
METHODS |= _METHODS
_cls: Any
for _cls in (dict, collections.OrderedDict, types.MappingProxyType):
    METHODS[_cls, "__getitem__"], METHODS[_cls, "get"] = containers.of_mapping, containers.get
    METHODS[_cls, "setdefault"], METHODS[_cls, "__setitem__"] = (
        containers.set_default,
        containers.store,
    )
for _cls in (tuple, list, collections.deque):
    METHODS[_cls, "__getitem__"], METHODS[_cls, "__setitem__"] = (
        containers.of_sequence,
        containers.store,
    )
    METHODS |= {(_cls, name): containers.search for name in ("index", "count", "remove")}
for _cls in (tuple, list, dict, set, frozenset, collections.deque, types.MappingProxyType, *_VIEWS):
    METHODS[_cls, "__len__"], METHODS[_cls, "__contains__"] = containers.length, containers.contains

# Functions.

functions(as_it_is, *(x for x in control.NAMES.values() if x not in (list, dict, set)))
functions(pure, *members(builtins, "bin chr hex oct ord bytes"))
functions(
    pure,
    *(
        x
        for own in (math, cmath)
        for name, x in vars(own).items()
        if callable(x) and name[0] != "_"
    ),
)
_SPECIAL = {
    int: "__int__ __index__",
    float: "__float__",
    complex: "__complex__",
    round: "__round__",
}
_SPECIAL |= {math.floor: "__floor__", math.ceil: "__ceil__", math.trunc: "__trunc__"}
for _function, _rule in python_numbers.rules().items():
    functions(on_numbers(_rule, *_SPECIAL.get(_function, "").split()), _function)
functions(text.formatting, str, repr, ascii, format)
functions(rules.reports, print, warnings.warn)
functions(as_it_is, managers.Managed.__enter__, managers.Managed.__exit__)
functions(managers.filters_warnings, warnings.simplefilter, warnings.filterwarnings)
functions(rules.type_of, type)
functions(rules.extreme, min, max)
functions(rules.accumulate, itertools.accumulate)
functions(rules.group, itertools.groupby)
functions(
    as_it_is, slice, property, staticmethod, classmethod, partial, types.MethodType, np.vectorize
)
functions(as_it_is, builtins.__build_class__, abc.get_cache_token)
functions(
    growing.on_lists(containers.changes_first),
    *members(heapq, "heapify heappush heappop heapreplace heappushpop"),
)
functions(growing.on_lists(containers.changes_first), *members(bisect, "insort_left insort_right"))
functions(growing.on_lists(pure), *members(bisect, "bisect_left bisect_right"))
functions(containers.count_elements, *members(collections, "_count_elements"))
functions(pure, threading.Lock, threading.RLock)
functions(pure, collections.namedtuple, typing.get_origin, typing.get_args)

_RULES: dict[Any, Any] = {
    abs: partial(protocols.unary, "abs"),
    bool: rules.new_bool,
    callable: rules.is_callable,
    delattr: attributes.delete,
    divmod: partial(protocols.binary, "divmod"),
    getattr: rules.get_attribute,
    hasattr: rules.has_attribute,
    hash: rules.hash_of,
    id: rules.identity,
    isinstance: rules.is_instance,
    issubclass: rules.is_subclass,
    iter: iteration.iterator_of,
    len: items.length,
    next: rules.next_of,
    pow: rules.power,
    range: rules.new_range,
    reversed: rules.backwards,
    setattr: lambda thing, name, value, /: attributes.store(
        natives.plain(name), False, value, thing
    ),
    sorted: rules.in_order,
    sum: rules.total,
    super: rules.new_super,
    vars: lambda thing, /: attributes.attribute(thing, "__dict__"),
    sequences.prange: rules.new_range,
    copy.copy: lambda x: rules.copied(x, None),
    copy.deepcopy: lambda x, memo=None: rules.copied(x, {}),
    itertools.starmap: rules.spread,
    math.prod: rules.product,
    operator.call: calls.call,
    operator.concat: partial(protocols.binary, "add"),
    operator.contains: lambda container, thing, /: items.is_in(thing, container),
    operator.delitem: items.delete,
    operator.getitem: items.item,
    operator.index: rules.index,
    operator.inv: partial(protocols.unary, "invert"),
    operator.is_: protocols.identical,
    operator.is_not: lambda a, b, /: control.negated(protocols.identical(a, b)),
    operator.not_: control.negated,
    operator.setitem: lambda thing, key, value, /: containers.store_item(False, value, thing, key),
    operator.truth: rules.new_bool,
}
for _name in protocols.BINARY:
    _RULES[getattr(operator, f"__{_name}__")] = partial(protocols.binary, _name)
    _RULES[getattr(operator, f"__i{_name}__")] = partial(protocols.update, _name)
_RULES |= {getattr(operator, x): partial(protocols.compare, x) for x in protocols.COMPARISONS}
_RULES |= {
    getattr(operator, x): partial(protocols.unary, x) for x in ("neg", "pos", "invert", "abs")
}
for _function, _rule in _RULES.items():
    functions(rule(_rule), _function)

# containers.py says what the letters mean.
_MOVERS: dict[str, list[Any]] = {
    "I": [zip, *members(itertools, "chain product zip_longest cycle pairwise")],
    "IP iterable=I start=P r=P n=P": [
        enumerate,
        *members(
            itertools, "islice permutations combinations combinations_with_replacement tee batched"
        ),
    ],
    "B": [any, all],
    "FI": [map],
    "FI.": [functools.reduce],
    "TI": [filter, *members(itertools, "filterfalse takewhile dropwhile")],
    "IB data=I selectors=B": [itertools.compress],
    "P start=P step=P": [itertools.count],
    ".P times=P": [itertools.repeat],
    "FP": [type(functools.cache(id))],
}
for _uses, _listed in _MOVERS.items():
    functions(mover(_uses), *_listed)
METHODS[itertools.chain, "from_iterable"] = mover(".N")
functions(rules.new_getter, operator.itemgetter, operator.attrgetter, operator.methodcaller)
callables.RECALLED.add(functools.singledispatch(id).dispatch.__code__)
