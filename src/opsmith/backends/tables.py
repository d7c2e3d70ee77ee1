"""The words of a program, from native/runtime/tables.h."""

from opsmith.native_tables import enumeration

STEP_KINDS = {name.lower(): number for name, number in enumeration("StepKind").items()}
INSTRUCTIONS, STATUSES = enumeration("Instruction"), enumeration("Fault")
