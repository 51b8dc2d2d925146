/* Whether this CPU can run a target's code. The host itself is built for the architecture's base.
 *
 * The instruction set's "isa.h" defines `int has_feature(const char *name)`. Where features do not settle the
 * length of a vector, it also defines MEASURES_VECTORS and `int measure_vector(void)`, which may raise SIGILL.
 */

#ifdef MEASURES_VECTORS

/* Older kernels and emulators do not announce these vectors, so the only way to know is to try one. */
static sigjmp_buf probe_exit;
static int probed_bytes;

static void leave_probe(int number) { siglongjmp(probe_exit, number); }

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

#else
static int vector_bytes(void) { return INT_MAX; }
#endif

/* `features` has a zero byte after each name, and one more at the end. */
static int check_cpu(const char *features, int least_vector_bytes) {
    int missing = 0;
    for (; *features; features += strlen(features) + 1) {
        if (has_feature(features) && vector_bytes()) continue;
        if (missing++) say_more(", %s", features);
        else fail("this CPU lacks %s", features);
    }
    if (missing) return -1;
    if (vector_bytes() < least_vector_bytes)
        return fail("this CPU's vectors have %d bits, and the code needs %d", 8 * vector_bytes(),
                    8 * least_vector_bytes);
    return 0;
}
