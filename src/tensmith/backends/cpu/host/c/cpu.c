/* Whether this CPU can run a target's code. The host itself is built for the architecture's base. */

#if defined(__x86_64__)

#include <cpuid.h>

static int has_feature(const char *name) {
    enum { EAX, EBX, ECX, EDX, YMM = 0x6, ZMM = 0xe6 };
    static const struct {
        const char *name;
        unsigned leaf, subleaf, word, bit, state; /* `state`: the registers that the system must save */
    } features[] = {
        {"sse3", 1, 0, ECX, 0, 0},          {"ssse3", 1, 0, ECX, 9, 0},
        {"sse4.1", 1, 0, ECX, 19, 0},       {"sse4.2", 1, 0, ECX, 20, 0},
        {"movbe", 1, 0, ECX, 22, 0},        {"popcnt", 1, 0, ECX, 23, 0},
        {"avx", 1, 0, ECX, 28, YMM},        {"fma", 1, 0, ECX, 12, YMM},
        {"f16c", 1, 0, ECX, 29, YMM},       {"lzcnt", 0x80000001, 0, ECX, 5, 0},
        {"bmi", 7, 0, EBX, 3, 0},           {"bmi2", 7, 0, EBX, 8, 0},
        {"avx2", 7, 0, EBX, 5, YMM},        {"avxvnni", 7, 1, EAX, 4, YMM},
        {"avx512f", 7, 0, EBX, 16, ZMM},    {"avx512dq", 7, 0, EBX, 17, ZMM},
        {"avx512cd", 7, 0, EBX, 28, ZMM},   {"avx512bw", 7, 0, EBX, 30, ZMM},
        {"avx512vl", 7, 0, EBX, 31, ZMM},   {"avx512vnni", 7, 0, ECX, 11, ZMM},
        {"avx512bf16", 7, 1, EAX, 5, ZMM},
    };
    unsigned words[4] = {0}, saved = 0;
    __get_cpuid(1, words + EAX, words + EBX, words + ECX, words + EDX);
    if (words[ECX] >> 27 & 1) __asm__("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    for (size_t i = 0; i < sizeof features / sizeof *features; i++)
        if (!strcmp(name, features[i].name))
            return __get_cpuid_count(features[i].leaf, features[i].subleaf, words, words + 1, words + 2, words + 3) &&
                   (words[features[i].word] >> features[i].bit & 1) &&
                   (saved & features[i].state) == features[i].state;
    return 0;
}

static int vector_bytes(void) { return INT_MAX; /* the features settle it */ }

#elif defined(__aarch64__)

static int has_feature(const char *name) { return !strcmp(name, "dotprod") && getauxval(AT_HWCAP) >> 20 & 1; }

static int vector_bytes(void) { return INT_MAX; }

#else

/* Older kernels and emulators do not announce these vectors, so the only way to know is to try one. */
static sigjmp_buf probe_exit;
static int probed_bytes;

static void leave_probe(int number) { siglongjmp(probe_exit, number); }

#if defined(__riscv)

static int has_feature_name(const char *name) { return !strcmp(name, "v"); }

static int measure_vector(void) {
    long bytes;
    /* `vsetivli zero, 1, e8`, which the drafts before RVV 1.0 lack, and then a read of `vlenb`. */
    __asm__ volatile(".word 0xcc00f057\n csrr %0, 0xc22" : "=r"(bytes));
    return (int)bytes;
}

#else

static int has_feature_name(const char *name) {
    return !strcmp(name, "hvxv66") || !strcmp(name, "hvx-length128b");
}

static int measure_vector(void) {
    static _Alignas(128) char vector[128 + 1];
    memset(vector, 1, sizeof vector);
    /* `v0 = vxor(v0, v0)`, and `vmem(r0) = v0`. */
    __asm__ volatile("r0 = %0\n .word 0x1c20c0e0\n .word 0x2820c000" : : "r"(vector) : "r0", "memory");
    return (int)((char *)memchr(vector, 1, sizeof vector) - vector);
}

#endif

static void probe(void) {
    struct sigaction ours = {.sa_handler = leave_probe}, theirs;
    sigaction(SIGILL, &ours, &theirs);
    if (!sigsetjmp(probe_exit, 1)) probed_bytes = measure_vector();
    sigaction(SIGILL, &theirs, NULL);
}

static int vector_bytes(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, probe);
    return probed_bytes;
}

static int has_feature(const char *name) { return has_feature_name(name) && vector_bytes(); }

#endif

/* `features` has a zero byte after each name, and one more at the end. */
static int check_cpu(const char *features, int least_vector_bytes) {
    int missing = 0;
    for (; *features; features += strlen(features) + 1) {
        if (has_feature(features)) continue;
        if (missing++) say_more(", %s", features);
        else fail("this CPU lacks %s", features);
    }
    if (missing) return -1;
    if (vector_bytes() < least_vector_bytes)
        return fail("this CPU's vectors have %d bits, and the code needs %d", 8 * vector_bytes(),
                    8 * least_vector_bytes);
    return 0;
}
