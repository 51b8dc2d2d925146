/* Lends a device's memory and threads to the server, which speaks to it over its standard streams.
 *
 * backends/cpu/host/runner.py lists the commands. The server builds the runner that it starts, so the two
 * always agree.
 */

#include "host.c"

#include <poll.h>

typedef struct {
    State state;
    int64_t log[LOG_COUNT];
    char *pages; /* of the log */
} Model;

/* Once the server has gone, there is nothing to do but exit, which releases everything. */
static void receive(void *data, int64_t bytes) {
    for (char *next = data; bytes > 0;) {
        ssize_t count = read(STDIN_FILENO, next, (size_t)smaller(bytes, 1 << 30));
        if (count > 0) next += count, bytes -= count;
        else if (count == 0 || errno != EINTR) _exit(count != 0);
    }
}

static void send_bytes(const void *data, int64_t bytes) {
    for (const char *next = data; bytes > 0;) {
        ssize_t count = write(STDOUT_FILENO, next, (size_t)smaller(bytes, 1 << 30));
        if (count > 0) next += count, bytes -= count;
        else if (errno != EINTR) _exit(1);
    }
}

/* A reply is a number, and the length of the words that follow if something was refused. */
static void reply(int64_t value) {
    int64_t header[] = {value, (int64_t)strlen(last_error)};
    send_bytes(header, sizeof header);
    send_bytes(last_error, header[1]);
}

static int64_t now(void) {
    int64_t fields[2];
    wide_clock_gettime(CLOCK_MONOTONIC, fields);
    return fields[0] * 1000000000 + fields[1];
}

static int64_t check(int64_t length, int64_t least_vector_bytes) {
    char *features = calloc((size_t)length + 1, 1);
    if (!features) _exit(1);
    receive(features, length);
    int status = check_cpu(features, (int)least_vector_bytes);
    free(features);
    return status;
}

static void *map_code(const void *image, int64_t bytes) {
    char *code = mmap(NULL, (size_t)bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    /* Linux brings the instruction cache up to date as a page first becomes executable. */
    if (code != MAP_FAILED && !mprotect(memcpy(code, image, (size_t)bytes), (size_t)bytes, PROT_READ | PROT_EXEC))
        return code;
    (void)fail("the system refused to map generated code: %s", strerror(errno));
    if (code != MAP_FAILED) munmap(code, (size_t)bytes);
    return NULL;
}

static Model *open_model(const Code *code, int64_t threads) {
    Model *model = (Model *)zero_slots(sizeof(Model) / SLOT_BYTES + 1);
    if (model && !open_state(&model->state, code, (int)threads)) return model;
    free(model);
    return NULL;
}

static void close_model(Model *model) {
    close_state(&model->state);
    free(model->pages), free(model);
}

/* Gives the log room for `more` bytes beyond what it holds. */
static int grow_log(Model *model, int64_t more) {
    int64_t used = model->log[LOG_NEXT] - ADDRESS(model->pages), bytes = larger(2 * used + more, 1 << 20);
    char *pages = allocate(bytes);
    if (!pages) return -1;
    memset(pages, 0, (size_t)bytes); /* touched now, and not in a timed call */
    if (used) memcpy(pages, model->pages, (size_t)used);
    free(model->pages);
    model->pages = pages;
    model->log[LOG_NEXT] = ADDRESS(pages) + used, model->log[LOG_END] = ADDRESS(pages) + bytes;
    return 0;
}

static int64_t run_once(Model *model, int64_t position) {
    for (int64_t *registers = model->state.registers;; position = registers[REGISTER_POSITION]) {
        int64_t status = resume(&model->state, position);
        if (status == STATUS_PAUSED) {
            /* The server is waiting for a reply, so any news of it is that it has gone. */
            if (poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, 0) > 0) _exit(0);
        } else if (status != STATUS_LOG_FULL || grow_log(model, registers[REGISTER_DETAIL])) {
            return status;
        }
    }
}

/* Runs `count` times, and writes when each run started and ended. With a `timer`, all are traced, and
 * the log's extent after each follows its times. */
static int64_t run(Model *model, int64_t position, int64_t frame, int64_t count, int64_t timer, int64_t *times) {
    int64_t *registers = model->state.registers, status = STATUS_DONE;
    /* A result takes the closure's place. The closure itself always follows the frame. */
    int64_t closure = frame ? frame + (VALUE_ITEMS + SLOTS(frame)[VALUE_COUNT]) * SLOT_BYTES : 0;
    registers[REGISTER_TRACE] = timer ? ADDRESS(model->log) : 0;
    model->log[LOG_TIMER] = timer, model->log[LOG_NEXT] = ADDRESS(model->pages);
    if (timer && !model->pages && grow_log(model, 0)) return STATUS_LOG_FULL;
    for (; count-- && status == STATUS_DONE; times += 3) {
        registers[REGISTER_FRAME] = frame;
        if (frame) SLOTS(frame)[VALUE_ITEMS] = closure;
        times[0] = now();
        status = run_once(model, position);
        times[1] = now(), times[2] = model->log[LOG_NEXT] - ADDRESS(model->pages);
    }
    return status;
}

static void serve(int64_t command, const int64_t *x) {
    Model *model = POINTER(x[0]);
    switch (command) {
    case COMMAND_CHECK: reply(check(x[0], x[1])); break;
    case COMMAND_START_WORKERS: reply(join_pool(x[0] ? (int)x[0] : default_threads())); break;
    case COMMAND_STOP_WORKERS: leave_pool(), reply(0); break;
    case COMMAND_ALLOCATE: reply(ADDRESS(allocate(x[0]))); break;
    case COMMAND_MAP_CODE: reply(ADDRESS(map_code(POINTER(x[0]), x[1]))); break;
    case COMMAND_OPEN: reply(ADDRESS(open_model(POINTER(x[0]), x[1]))); break;
    case COMMAND_REGISTERS: reply(ADDRESS(model->state.registers)); break;
    case COMMAND_FAILURE: reply(ADDRESS(model->state.failure)); break;
    case COMMAND_LOG: reply(ADDRESS(model->pages)); break;
    case COMMAND_PREPARE: reply(prepare(&model->state, x[1])); break;
    case COMMAND_RUN: reply(run(model, x[1], x[2], x[3], x[4], POINTER(x[5]))); break;
    case COMMAND_READ: send_bytes(POINTER(x[0]), x[1]); break;
    case COMMAND_WRITE: receive(POINTER(x[0]), x[1]); break;
    case COMMAND_COPY: memcpy(POINTER(x[0]), POINTER(x[1]), (size_t)x[2]); break;
    case COMMAND_FILL: memset(POINTER(x[0]), (int)x[1], (size_t)x[2]); break;
    case COMMAND_FREE: free(POINTER(x[0])); break;
    case COMMAND_UNMAP_CODE: munmap(POINTER(x[0]), (size_t)x[1]); break;
    case COMMAND_SWEEP: enter(&model->state, SWEEP_POSITION); break;
    case COMMAND_CLOSE: close_model(model); break;
    default: fprintf(stderr, "unknown command %lld: are the streams passed on unchanged?\n", (long long)command), _exit(2);
    }
}

int main(void) {
    send_bytes(GREETING, sizeof GREETING - 1);
    for (int64_t words[COMMAND_WORDS];; last_error[0] = 0) {
        receive(words, sizeof words);
        serve(words[0], words + 1);
    }
}
