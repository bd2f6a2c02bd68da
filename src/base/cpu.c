#include "base/cpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

const char *isa_name(isa tier) {
    static const char *const names[ISA_COUNT] = {"c",          "avx2", "avxvnni", "avx512",
                                                 "avx512vnni", "amx",  "dotprod", "i8mm"};
    return names[tier];
}

#ifdef __x86_64__
/* Linux lets a process use AMX's registers only after it has asked for them. */
static bool enable_amx(void) {
#ifdef __linux__
    enum {
        AMX_TILE_AND_INT8 = 3 << 24,
        REQUEST_PERMISSION = 0x1023, /* ARCH_REQ_XCOMP_PERM */
        TILE_DATA = 18,
    };
    unsigned a = 0, b = 0, c = 0, d = 0;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & AMX_TILE_AND_INT8) == AMX_TILE_AND_INT8 &&
           syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
    return false;
#endif
}

static unsigned detect_tiers(void) {
    unsigned a = 0, b = 0, c = 0, d = 0, tiers = 1u << ISA_C;
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
        !__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_F16C))
        return tiers;
    tiers |= 1u << ISA_AVX2;
    if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1u << 4))
        tiers |= 1u << ISA_AVXVNNI;
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        tiers |= 1u << ISA_AVX512 | (__builtin_cpu_supports("avx512vnni") ? 1u << ISA_AVX512VNNI : 0);
    if (tiers >> ISA_AVX512VNNI & 1 && enable_amx())
        tiers |= 1u << ISA_AMX;
    return tiers;
}
#elif defined(__aarch64__)
#ifdef __APPLE__
static bool has_feature(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) == 0 && value;
}
#endif

static unsigned detect_tiers(void) {
#ifdef __APPLE__
    bool dotprod = has_feature("hw.optional.arm.FEAT_DotProd"),
         i8mm = has_feature("hw.optional.arm.FEAT_I8MM");
#else
    bool dotprod = getauxval(AT_HWCAP) & 1 << 20, i8mm = getauxval(AT_HWCAP2) & 1 << 13;
#endif
    return 1u << ISA_C | (unsigned)dotprod << ISA_DOTPROD | (unsigned)(dotprod && i8mm) << ISA_I8MM;
}
#else
static unsigned detect_tiers(void) {
    return 1u << ISA_C;
}
#endif

bool isa_supported(isa tier) {
    static _Atomic unsigned tiers; /* CPUID traps to the hypervisor, so ask once */
    if (!tiers)
        tiers = detect_tiers();
    return tiers >> tier & 1;
}

static isa named_tier(const char *name) {
    int tier = 0;
    while (tier < ISA_COUNT && strcasecmp(name, isa_name(tier)) != 0)
        tier++;
    return tier;
}

isa isa_active(void) {
    const char *name = getenv("INGOT_ISA");
    int tier = name ? named_tier(name) : ISA_COUNT;
    if (tier < ISA_COUNT && isa_supported(tier))
        return tier;
    for (tier = ISA_COUNT - 1; !isa_supported(tier);)
        tier--;
    return tier;
}

bool isa_check_environment(error *err) {
    const char *name = getenv("INGOT_ISA");
    if (!name || !*name || named_tier(name) == isa_active())
        return true;
    char list[128] = "";
    for (int tier = 0; tier < ISA_COUNT; tier++)
        if (isa_supported(tier))
            snprintf(list + strlen(list), sizeof list - strlen(list), " %s", isa_name(tier));
    return fail_as(err, ERROR_USAGE, "INGOT_ISA=%s is not a tier of this CPU; choose from:%s", name, list);
}

bool cpu_has_fast_bf16(void) {
#ifdef __x86_64__
    return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16");
#else
    return false;
#endif
}

void cpu_name(char out[64]) {
    unsigned words[13] = {0};
#ifdef __x86_64__
    for (unsigned i = 0, *w = words; i < 3; i++, w += 4)
        __get_cpuid(0x80000002 + i, w, w + 1, w + 2, w + 3);
#elif defined(__APPLE__)
    sysctlbyname("machdep.cpu.brand_string", words, &(size_t){sizeof words - 1}, NULL, 0);
#elif defined(__aarch64__)
    snprintf((char *)words, sizeof words, "Arm");
#endif
    const char *name = (const char *)words;
    name += strspn(name, " ");
    size_t length = strlen(name);
    while (length && name[length - 1] == ' ')
        length--;
    snprintf(out, 64, "%.*s", length ? (int)length : 63, length ? name : "unknown CPU");
}
