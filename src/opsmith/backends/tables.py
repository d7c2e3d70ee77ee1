"""The words of a program, from native/runtime/tables.h."""

from opsmith.native_tables import enumeration

CONTROL_KINDS = {name.lower(): number for name, number in enumeration("ControlKind").items()}
STEP_KINDS = {name.lower(): number for name, number in enumeration("StepKind").items()}
STEP_KINDS |= CONTROL_KINDS
INSTRUCTIONS, STATUSES = enumeration("Instruction"), enumeration("Fault")
