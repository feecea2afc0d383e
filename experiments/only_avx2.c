/* With this library preloaded, a process on x86 Linux sees a processor without AVX-512, AMX and VNNI.
   ONNX Runtime has no setting for that. The kernel turns each `cpuid` into a signal, which is
   answered here. */

#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static long allow_cpuid(int is_allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, is_allowed); }

static void answer(int number, siginfo_t *cause, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  if (memcmp((void *)registers[REG_RIP], "\x0f\xa2", 2)) {
    signal(SIGSEGV, SIG_DFL); /* It is a real fault, which now ends the process. */
    return;
  }
  unsigned leaf = registers[REG_RAX], part = registers[REG_RCX], a, b, c, d;
  allow_cpuid(1);
  __cpuid_count(leaf, part, a, b, c, d);
  allow_cpuid(0);
  if (leaf == 7 && part == 0) b &= ~0xdc230000, c &= ~0x00005842, d &= ~0x03c0010c;
  if (leaf == 7 && part == 1) a = d = 0;
  registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void start(void) {
  unsetenv("LD_PRELOAD"); /* A compiler that this process starts would take the signal for a crash. */
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO}, NULL);
  if (allow_cpuid(0)) perror("This processor cannot hide its instructions"), exit(2);
}
