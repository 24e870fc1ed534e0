// Which instruction sets this CPU, and its operating system, can run.
#include "isa.h"

int streams_unaided;

#if defined(HAVE_X86)
#ifndef _MSC_VER
#include <cpuid.h>
#endif

enum { EAX, EBX, ECX, EDX };

static uint32_t cpu_id(int leaf, int reg) {
#ifdef _MSC_VER
    int regs[4];
    __cpuid(regs, 0);
    if (regs[EAX] < leaf) return 0;
    __cpuidex(regs, leaf, 0);
#else
    unsigned regs[4];
    if (!__get_cpuid_count(leaf, 0, &regs[EAX], &regs[EBX], &regs[ECX], &regs[EDX])) return 0;
#endif
    return (uint32_t)regs[reg];
}

static int has_bits(int leaf, int reg, uint32_t bits) { return (cpu_id(leaf, reg) & bits) == bits; }

static int os_saves(uint32_t registers) {
#ifdef _MSC_VER
    uint32_t saved = (uint32_t)_xgetbv(0);
#else
    uint32_t saved, high;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
#endif
    return (saved & registers) == registers;
}

static int has_avx2(void) {
    const uint32_t fma = 1u << 12, xsave = 1u << 27, f16c = 1u << 29, avx2 = 1u << 5;
    return has_bits(1, ECX, fma | xsave | f16c) && has_bits(7, EBX, avx2) && os_saves(0x06);
}

static int has_avx512bw(void) {
    const uint32_t f = 1u << 16, dq = 1u << 17, bw = 1u << 30, vl = 1u << 31;
    return has_avx2() && has_bits(7, EBX, f | dq | bw | vl) && os_saves(0xe6);
}

static int has_avx512(void) {
    const uint32_t vnni = 1u << 11;
    return has_avx512bw() && has_bits(7, ECX, vnni);
}

static int is_zen4(void) {
    const uint32_t amd = 0x68747541, signature = cpu_id(1, EAX);  // "Auth", of "AuthenticAMD"
    const uint32_t family = (signature >> 8 & 15) + (signature >> 20 & 255);
    return cpu_id(0, EBX) == amd && family == 25 && has_avx512();  // Zen 3 is of that family too
}

#elif defined(HAVE_NEON) && defined(__linux__)
#include <sys/auxv.h>
static int has_dot_product(void) { return (getauxval(AT_HWCAP) >> 20) & 1; }  // HWCAP_ASIMDDP
#elif defined(HAVE_NEON) && defined(_WIN32)
#include <windows.h>
static int has_dot_product(void) { return IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE); }
#elif defined(HAVE_NEON) && defined(__ARM_FEATURE_DOTPROD)
static int has_dot_product(void) { return 1; }  // every Apple silicon Mac
#elif defined(HAVE_NEON)
static int has_dot_product(void) { return 0; }
#endif

const Isa *supported_isa(int rank) {
#if defined(HAVE_X86)
    streams_unaided = is_zen4();
    if (has_avx512() && rank-- == 0) return &isa_avx512;
    if (has_avx512bw() && rank-- == 0) return &isa_avx512bw;
    if (has_avx2() && rank-- == 0) return &isa_avx2;
#elif defined(HAVE_NEON)
    if (has_dot_product() && rank-- == 0) return &isa_neon;
#endif
    return rank == 0 ? &isa_portable : NULL;
}
