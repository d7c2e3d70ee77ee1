/* What a vendor's kit would give you: start-up code, a console, and a little of the C library. */
#include <stddef.h>
#include <stdint.h>

extern char data_start[], data_end[], data_in_flash[], bss_end[], stack_top[];
int main(void);

/* Asks the debugger, or QEMU. */
static void semihost(int request, const void* argument) {
  register int r0 __asm__("r0") = request;
  register const void* r1 __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

void print(const char* text) { semihost(4, text); }

void print_number(uint32_t number) {
  if (number > 9) print_number(number / 10);
  print((char[]){'0' + number % 10, 0});
}

static void stop(int failed) { semihost(0x18, (void*)(failed ? 0x20023 : 0x20026)); }
static void fault(void) { stop(1); }

void reset(void) {
  *(volatile uint32_t*)0xE000ED88 |= 0xF << 20; /* turns the floating-point unit on */
  __asm__ volatile("dsb; isb");
  for (volatile char* at = data_start; at < bss_end; at++)
    *at = at < data_end ? data_in_flash[at - data_start] : 0;
  stop(main());
}

__attribute__((section(".vectors"), used)) static void* const vectors[] = {stack_top, reset, fault,
                                                                           fault};

size_t strlen(const char* text) {
  const volatile char* end = text;
  while (*end) end++;
  return end - text;
}

int strcmp(const char* a, const char* b) {
  while (*a && *a == *b) a++, b++;
  return (unsigned char)*a - (unsigned char)*b;
}

char* strchr(const char* text, int letter) {
  for (; *text != letter; text++)
    if (!*text) return NULL;
  return (char*)text;
}
