/* The memory of Arm's MPS2 (Cortex-M4) and MPS3 (Cortex-M55) boards, as QEMU has them. */
ENTRY(reset)
MEMORY {
  flash : ORIGIN = 0, LENGTH = 512K
  ram : ORIGIN = 0x20000000, LENGTH = 512K
}
SECTIONS {
  .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > flash
  .data : { data_start = .; *(.data*) data_end = .; } > ram AT > flash
  .bss : { *(.bss*) bss_end = .; } > ram
  /DISCARD/ : { *(.ARM.exidx*) }
  data_in_flash = LOADADDR(.data);
  stack_top = ORIGIN(ram) + LENGTH(ram);
}
