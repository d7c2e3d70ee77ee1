"""Writes a library's C header, and the typed functions that it declares."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opsmith.build.exports import Export
from opsmith.native_tables import NATIVE
from opsmith.schema.model import TENSOR, Argument, Type

# Words that a parameter cannot be called in C or in C++, and the names of our own parameters.
_RESERVED = frozenset(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl
    complex concept const const_cast consteval constexpr constinit continue decltype default delete
    do double dynamic_cast else enum errno explicit export extern false float for friend goto if
    imaginary inline int linux long mutable namespace new noexcept not not_eq nullptr operator or
    or_eq private protected public register reinterpret_cast requires restrict return short signed
    sizeof static static_assert static_cast stderr stdin stdout struct switch template this
    thread_local throw true try typedef typeid typename typeof union unix unsigned using virtual
    void volatile while xor xor_eq context results workspace_bytes""".split()
)
_VALUES = {
    **dict.fromkeys(("Scalar", "complex"), ("double", "NUMBER")),
    **dict.fromkeys(("float", "SymFloat"), ("double", "FLOAT")),
    **dict.fromkeys(("int", "SymInt", "DeviceIndex"), ("int64_t", "INT")),
    **dict.fromkeys(("bool", "SymBool"), ("bool", "INT")),
    "ScalarType": ("DLDataType", "DTYPE"),
}
_WEIGHTS = """\
/* Before the first call, give the library @.weights: by its path, which is mapped, or as bytes at a
 * multiple of 64, which you keep. WebAssembly has only the second. The first weights to be accepted
 * serve every thread until they are unloaded, between calls; later ones are only checked. */
UPPER_API @_status @_load_weights(const char* path);
UPPER_API @_status @_use_weights(const void* data, size_t bytes);
UPPER_API void @_unload_weights(void);

/* To hold several fine-tunes, open the weights file that each one's build wrote. Those that a
 * thread selects serve its calls, until it selects others, or null for the loaded ones. Close them
 * when no other thread has them selected. WebAssembly lacks these. */
typedef struct @_weights @_weights;
UPPER_API @_status @_open_weights(const char* path, const @_weights** weights);
UPPER_API @_status @_select_weights(const @_weights* weights);
UPPER_API void @_close_weights(const @_weights* weights);

/* After each step of a model, the calling thread tells this function which step of steps.json that
 * was, its nanoseconds, and the lengths of its loops. Null stops that. WebAssembly lacks it. */
UPPER_API void @_watch_steps(
    void (*watcher)(int64_t step, int64_t time, const int64_t* loops, int rank));
"""
_STATE = """\
/* The buffers that the model writes are a block of your memory, best at a multiple of 64 bytes.
 * Give it their exported values after the weights are loaded, and again to start afresh. memcpy
 * copies it. Do neither during a call. It serves one call at a time, and a second gets UPPER_BUSY.
 * In a call by name it is a tensor of that many uint8s. */
UPPER_API size_t @_state_bytes(void);
UPPER_API @_status @_state_init(void* state);
"""
_PROCEDURES = """\
/* A function that was written with `ops.jit` writes to the arguments that its schema marks with
 * `!`. Those may overlap no other, unless its signature says so. It takes its working memory from
 * malloc, and no workspace. Each result goes to an output, which has no dimensions for a
 * number; a result that is marked as an argument has no output. Where Python would raise, it stops
 * with UPPER_BAD_DATA, and the message has the exception's name. */
"""
_REHEARSES = "The data gives its results' sizes, so `_infer` runs it, on copies of what it writes."
_LOOPS = """\
/* After each trip of a model's loop, the calling thread asks this function whether to stop. If so,
 * the call returns UPPER_INTERRUPTED. One function serves all threads, and null means never. */
UPPER_API void @_set_interrupt(bool (*interrupt)(void));
"""
_PADDED = (
    "`_infer` gives the most that these can be. The last output says how much of each is used:"
)
_ROOM = (
    "`room` is an empty tensor of shape (0, n), and those with no other bound are cut to n. If the "
    "last output is larger than that, call again with more."
)
_BARE = """\
/* This build is for a microcontroller. It has no heap and no threads, and any weights are among
 * its constants. Tensors must be aligned to their dtypes, and an output may overlap an input only
 * where no copy is needed. A call takes at most this much stack, and at most this workspace, which
 * you must give it. For an operator whose sizes have no bound, only its `_infer` can say. */
"""
_NONE = "Argument{UPPER(NONE)}"


class Parameter(NamedTuple):
    types: tuple[str, ...]  # a list's second is its length
    argument: str  # makes the generic argument from the parameters, which are `@` and `@_count`


_STATE_PARAMETER = Parameter(("void*",), "Argument{UPPER(TENSOR), &state.tensor}")


def _parameter(argument: Argument) -> Parameter:
    kind = argument.type
    optional, base = kind.is_optional, kind.base
    tensor = "DLTensor*" if argument.writes else "const DLTensor*"
    if kind.is_list:
        items = {"Tensor": (f"{tensor} const*", "TENSORS"), "float": ("const double*", "FLOATS")}
        pointer, name = items.get(base, ("const int64_t*", "INTS"))
        made = f"Argument{{UPPER({name}), @, (i64)@_count}}"
        return Parameter((pointer, "size_t"), f"@ ? {made} : {_NONE}" if optional else made)
    if base in ("Tensor", "str"):
        pointer, name = (tensor, "TENSOR") if base == "Tensor" else ("const char*", "STRING")
        return Parameter((pointer,), f"Argument{{UPPER({name}), @}}")
    if base not in _VALUES:  # such as a generator or a memory format, which is always None
        return Parameter((), _NONE)
    plain, name = _VALUES[base]
    value = "*@" if optional else "@"
    members = {"INT": f"nullptr, {value}", "DTYPE": f"&{value}"}.get(name, f"nullptr, 0, {value}")
    made = f"Argument{{UPPER({name}), {members}}}"
    return (
        Parameter((f"const {plain}*",), f"@ ? {made} : {_NONE}")
        if optional
        else Parameter((plain,), made)
    )


def arguments_of(export: Export) -> list[Argument]:
    """The schema's, and then an output for each result that is not one of them."""
    variant = export.variants[-1]
    arguments = list(variant.schema.arguments)
    fresh = [r for r, to in zip(variant.results, variant.destinations, strict=True) if to is None]
    for index, result in enumerate(fresh):
        kind = Type("Tensor", ("[]",)) if result.type.is_list else TENSOR
        arguments.append(Argument.output(f"out{index}" if len(fresh) > 1 else "out", kind))
    return arguments


def _safe_names(arguments: Sequence[Argument]) -> Iterator[str]:
    taken = set(_RESERVED)
    for index, argument in enumerate(arguments):
        # A name in capitals may be a macro, and one that ends in _t a type.
        plain = re.fullmatch(r"[a-z]\w*(?<!_t)", argument.name or "", re.ASCII)
        name = plain[0] if plain else f"argument{index}"
        while {name, f"{name}_count"} & taken:
            name += "_"
        taken |= {name, f"{name}_count"}
        yield name


def _functions(
    prefix: str, export: Export, plain_names: bool
) -> Iterator[tuple[str, list[str], bool]]:
    """The head of each typed function, its generic arguments, and whether it only infers."""
    everything = arguments_of(export)
    names = (
        [f"p{k}" for k in range(len(everything))] if plain_names else list(_safe_names(everything))
    )
    for function, infers in ((export.function, False), (export.infer, True)):
        declared, made = [f"{prefix}_context* context"], []
        for index, (argument, name) in enumerate(zip(everything, names, strict=True)):
            if not (infers and argument.is_out):
                is_state = export.has_state and index == 0
                types, template = _STATE_PARAMETER if is_state else _parameter(argument)
                declared += map(" ".join, zip(types, (name, f"{name}_count"), strict=False))
                made.append(template.replace("@", name))
        declared += [f"{prefix}_shape* results", "size_t* workspace_bytes"] * infers
        yield f"{prefix}_status {prefix}_{function}({', '.join(declared)})", made, infers


def _comment(lines: Sequence[str]) -> str:
    safe = (re.sub(r"\*(?=/)|/(?=\*)|\?(?=\?)", r"\g<0> ", ascii(line)[1:-1]) for line in lines)
    return "/* " + "\n * ".join(line.replace("\\'", "'") for line in safe) + " */"


def workspace_bytes(export: Export) -> int | None:
    """On a microcontroller, with room to align it. None if a size has no bound."""
    most = max(own.needs.workspace for s in export.signatures for own in s.programs)
    return int(most + 63 * (most > 0)) if most < 2**31 else None


def _limits(prefix: str, exports: Sequence[Export], stack: int) -> str:
    names = ((f"{prefix}_{x.function.removesuffix('_out')}".upper(), x) for x in exports)
    known = ((name, workspace_bytes(export)) for name, export in names)
    lines = (f"#define {name}_WORKSPACE_BYTES {size}\n" for name, size in known if size is not None)
    return f"{_BARE}#define {prefix.upper()}_STACK_BYTES {stack}\n{''.join(lines)}"


def header(prefix: str, exports: Sequence[Export], has_weights: bool, stack: int = 0) -> str:
    """`stack` is given for a microcontroller."""
    texts = [_WEIGHTS] * has_weights + [_STATE] * any(export.has_state for export in exports)
    texts += [_PROCEDURES] * any(export.signatures[0].procedure for export in exports)
    has_loops = any("loop" in s.step_kinds for export in exports for s in export.signatures)
    texts += [_LOOPS] * (has_loops and not stack)
    lines = ["", *(text.replace("UPPER", prefix.upper()).replace("@", prefix) for text in texts)]
    lines += [_limits(prefix, exports, stack)] if stack else []
    for export in exports:
        about = [str(variant.schema) for variant in export.variants]
        about += ["Built for:", *(f"  {s.with_bounds}" for s in export.signatures)]
        about += [_REHEARSES] * any(
            s.procedure and s.procedure.sizes_depend_on_data for s in export.signatures
        )
        if export.result_sizes:
            about += [_PADDED, *(f"  dimension {d} of out{k}" for k, d in export.result_sizes)]
        about += [_ROOM] * export.has_room
        lines.append(_comment(about))
        heads = (head for head, _, _ in _functions(prefix, export, plain_names=False))
        lines += [*(f"{prefix.upper()}_API {head};" for head in heads), ""]
    words = {"PREFIX": prefix, "UPPER": prefix.upper(), "/* DECLARATIONS */": "\n".join(lines)}
    words['#include "dlpack_types.h"\n'] = (NATIVE / "runtime/dlpack_types.h").read_text()
    template = (NATIVE / "library/api.h").read_text()
    return re.sub("|".join(map(re.escape, words)), lambda word: words[word[0]], template)


def definitions(prefix: str, export: Export, table: str) -> Iterator[str]:
    for head, made, infers in _functions(prefix, export, plain_names=True):
        rest = ", true, results, workspace_bytes" * infers
        yield f"{head} {{"
        if export.has_state:
            yield "  const StateTensor state(p0);"
        yield f"  const Argument arguments[] = {{{', '.join(made)}}};"
        yield f"  return enter({table}, context, arguments, {len(made)}{rest});"
        yield "}"
