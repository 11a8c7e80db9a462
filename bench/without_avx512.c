// Hides AVX-512 from a process, which holds every peer to AVX2. Their own settings miss some of
// their kernels, such as OpenVINO's matrix products. It needs Linux, and `cpuid_fault` in
// /proc/cpuinfo. bench/README.md shows how to use it.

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

// The instruction `cpuid` faults, and is answered here.
static void answer(int number, siginfo_t *fault, void *context) {
    greg_t *r = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (fault->si_code != SI_KERNEL || memcmp((void *)r[REG_RIP], "\x0f\xa2", 2) != 0) {
        signal(number, SIG_DFL);
        return;
    }
    unsigned leaf = r[REG_RAX], subleaf = r[REG_RCX], a, b, c, d;
    allow_cpuid(1);
    __cpuid_count(leaf, subleaf, a, b, c, d);
    allow_cpuid(0);
    if (leaf == 7 && subleaf == 0) {
        b &= ~(bit_AVX512F | bit_AVX512DQ | bit_AVX512IFMA | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL);
        c &= ~(bit_AVX512VBMI | bit_AVX512VBMI2 | bit_AVX512VNNI | bit_AVX512BITALG | bit_AVX512VPOPCNTDQ);
        d &= ~(bit_AVX512VP2INTERSECT | bit_AVX512FP16 | bit_AMX_BF16 | bit_AMX_TILE | bit_AMX_INT8);
    } else if (leaf == 7 && subleaf == 1) {
        a &= ~bit_AVX512BF16;
    }
    r[REG_RAX] = a, r[REG_RBX] = b, r[REG_RCX] = c, r[REG_RDX] = d;
    r[REG_RIP] += 2;
}

__attribute__((constructor)) static void start(void) {
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO}, NULL);
    if (allow_cpuid(0) != 0) {
        perror("this machine cannot hide AVX-512");
        exit(1);
    }
}
