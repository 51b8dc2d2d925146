/* The functions of an exported library. "tables.h" describes the model, and PUBLIC(x) prefixes its name. */

#include "host.c"

#pragma GCC visibility push(default)
#include "library.h"
#pragma GCC visibility pop

/* An input or an output. The registers are those of a straight function. */
typedef struct {
    tensmith_info info;
    int64_t fallback; /* the offset of an input's default in the weights, or -1 */
    int64_t address_register;
    const int64_t *size_registers; /* 0 for an input's fixed sizes */
} Port;

/* In `text`, "%" and then "A" stands for the first value, "%B" for the second, and "%%" for itself. */
typedef struct {
    const char *text;
    const int64_t *registers;
} Check;

#include "tables.h"

EMBEDDED image[] __asm__(SYMBOL_PREFIX "image"), program[] __asm__(SYMBOL_PREFIX "program");
EMBEDDED initial_registers[] __asm__(SYMBOL_PREFIX "registers");
/* Reached through memory, since the weights may be too large for a relative address to span. */
EMBEDDED embedded_weights[] __asm__(SYMBOL_PREFIX "weights");
static const char *const volatile weights = embedded_weights;

typedef struct {
    tensmith_tensor tensor;
    int64_t shape[MAX_RANK + 1], bytes, capacity;
    void *memory, *retired; /* `retired` is an earlier result that this run reads */
} Output;

typedef struct PUBLIC(model) {
    State state;
    int has_results;
    int64_t body; /* where to start while the inputs' shapes are `shapes`, or 0 */
    int64_t shapes[PORT_COUNT + 1][MAX_RANK + 1];
    tensmith_tensor inputs[PORT_COUNT + 1];
    Output outputs[OUTPUT_COUNT + 1];
    /* A procedure's first frame, its closure, and a value for each input. */
    int64_t frame[VALUE_ITEMS + 1 + PORT_COUNT], closure[VALUE_ITEMS];
    int64_t values[PORT_COUNT + 1][VALUE_ITEMS + MAX_RANK];
} Model;

/* Errors */

static int fail_with(const char *text, const int64_t *values, const int64_t *picks) {
    for (last_error[0] = 0; *text; text++) {
        if (*text != '%' || *++text == '%') say_more("%c", *text);
        else say_more("%lld", (long long)values[picks[*text - 'A']]);
    }
    return -1;
}

static int explain(const State *state, int64_t status) {
    const int64_t *registers = state->registers, *failure = state->failure, detail = registers[REGISTER_DETAIL];
    switch (status) {
    case STATUS_CHECK_FAILED: return fail_with(checks[detail].text, registers, checks[detail].registers);
    case STATUS_KERNEL_FAILED:
        return fail_with(failures[first_failures[detail] + failure[FAILURE_CODE] - 1], failure,
                         (const int64_t[]){FAILURE_VALUE, FAILURE_LIMIT});
    case STATUS_OVERFLOW: return fail("a tensor is too large to allocate: its size overflows 64 bits");
    case STATUS_TOO_DEEP: return fail("runaway recursion: the calls nest %lld deep", (long long)registers[REGISTER_DEPTH]);
    case STATUS_NEEDS_MEMORY: return -1;
    default: return fail("the run is out of memory, holding %lld bytes", (long long)registers[REGISTER_HEAP_BYTES]);
    }
}

static void begin_wrong_shape(const char *name, const tensmith_tensor *tensor) {
    (void)fail("input '%s' has shape (", name);
    for (int axis = 0; axis < tensor->rank; axis++) say_more("%s%lld", axis ? ", " : "", (long long)tensor->shape[axis]);
    say_more("), but ");
}

/* Inputs */

/* -1 if they overflow. */
static int64_t bytes_of(const tensmith_tensor *tensor) {
    int64_t bytes = tensmith_dtype_bytes(tensor->dtype);
    for (int axis = 0; axis < tensor->rank; axis++)
        if (!tensor->shape[axis]) return 0;
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->shape[axis] > INT64_MAX / bytes) return -1;
        bytes *= tensor->shape[axis];
    }
    return bytes;
}

/* The size must equal that of every earlier axis with the same name. */
static int check_size(const Model *model, int port, int axis) {
    const tensmith_info *info = &ports[port].info;
    const char *name = info->size_names[axis];
    int64_t size = model->inputs[port].shape[axis];
    if (size < 0 || (!name && size != info->shape[axis])) {
        begin_wrong_shape(info->name, model->inputs + port);
        if (size < 0) say_more("a size cannot be negative");
        else say_more("needs size %lld on axis %d", (long long)info->shape[axis], axis);
        return -1;
    }
    for (int other = 0; name && other <= port; other++)
        for (int place = 0; place < (other < port ? ports[other].info.rank : axis); place++) {
            const char *its_name = ports[other].info.size_names[place];
            int64_t its_size = model->inputs[other].shape[place];
            if (!its_name || its_size == size || strcmp(name, its_name)) continue;
            begin_wrong_shape(info->name, model->inputs + port);
            say_more("'%s' set %s = %lld", ports[other].info.name, name, (long long)its_size);
            return -1;
        }
    return 0;
}

static int take_input(Model *model, int port, const tensmith_tensor *given) {
    const tensmith_info *info = &ports[port].info;
    if (given->dtype != info->dtype) return fail("input '%s' must be %s", info->name, dtype_names[info->dtype]);
    if (given->rank != info->rank)
        return fail("input '%s' needs rank %d, not %d", info->name, info->rank, given->rank);
    if (info->rank && !given->shape) return fail("input '%s' has no shape", info->name);
    /* The shape is copied, for it may be that of an output. */
    tensmith_tensor *input = model->inputs + port;
    *input = *given, input->shape = model->shapes[port];
    for (int axis = 0; axis < info->rank; axis++) {
        if (model->shapes[port][axis] != given->shape[axis]) model->body = 0;
        model->shapes[port][axis] = given->shape[axis];
    }
    for (int axis = 0; !model->body && axis < info->rank; axis++)
        if (check_size(model, port, axis)) return -1;
    int64_t bytes = bytes_of(input);
    if (bytes < 0 || bytes > PTRDIFF_MAX) return fail("input '%s' is larger than the address space", info->name);
    if (bytes && !input->data) return fail("input '%s' has no data", info->name);
    if (ADDRESS(input->data) % tensmith_dtype_bytes(info->dtype))
        return fail("input '%s' is not aligned to its elements", info->name);
    for (int64_t i = 0; info->dtype == TENSMITH_BOOL && i < bytes; i++)
        if (((const uint8_t *)input->data)[i] > 1) return fail("input '%s' holds a byte that is not 0 or 1", info->name);
    return 0;
}

/* Outputs */

static int is_read(const Model *model, const Output *output) {
    for (int port = 0; port < PORT_COUNT; port++)
        if ((uintptr_t)model->inputs[port].data - (uintptr_t)output->memory < (uint64_t)output->capacity) return 1;
    return 0;
}

/* Gives the output memory for its shape. */
static int reserve_output(Model *model, int index) {
    Output *output = model->outputs + index;
    const tensmith_info *info = &results[index].info;
    output->tensor = (tensmith_tensor){NULL, info->dtype, info->rank, output->shape};
    output->bytes = bytes_of(&output->tensor);
    if (!output->memory || output->bytes > output->capacity || is_read(model, output) ||
        output->capacity > larger(LARGE_ARENA, 4 * output->bytes)) {
        output->retired = output->memory;
        output->memory = allocate(output->bytes);
        output->capacity = output->memory ? output->bytes : 0;
        if (!output->memory) return say_more(", for output '%s'", info->name), -1;
    }
    output->tensor.data = output->memory;
    return 0;
}

/* Runs */

static int finish(State *state, int64_t position) {
    int64_t status = resume(state, position);
    while (status == STATUS_PAUSED) status = resume(state, state->registers[REGISTER_POSITION]);
    return status == STATUS_DONE ? 0 : explain(state, status);
}

static int run_straight(Model *model) {
    int64_t *registers = model->state.registers;
    for (int port = 0; port < PORT_COUNT; port++) {
        registers[ports[port].address_register] = ADDRESS(model->inputs[port].data);
        for (int axis = 0; axis < ports[port].info.rank; axis++)
            if (ports[port].size_registers[axis]) registers[ports[port].size_registers[axis]] = model->shapes[port][axis];
    }
    if (!model->body) {
        int64_t status = prepare(&model->state, ENTRY);
        if (status != STATUS_DONE) return explain(&model->state, status);
        model->body = registers[REGISTER_POSITION];
    }
    for (int index = 0; index < OUTPUT_COUNT; index++) {
        for (int axis = 0; axis < results[index].info.rank; axis++)
            model->outputs[index].shape[axis] = registers[results[index].size_registers[axis]];
        if (reserve_output(model, index)) return -1;
        registers[results[index].address_register] = ADDRESS(model->outputs[index].memory);
    }
    return finish(&model->state, model->body);
}

static int64_t describe(int64_t *value, int64_t kind, int64_t count, int64_t tag, const void *data) {
    value[VALUE_KIND] = kind, value[VALUE_COUNT] = count, value[VALUE_TAG] = tag;
    value[VALUE_DATA] = ADDRESS(data), value[VALUE_REFERENCES] = IMMORTAL;
    return ADDRESS(value);
}

static int run_procedure(Model *model) {
    int64_t *items = model->frame + VALUE_ITEMS;
    model->state.registers[REGISTER_FRAME] = describe(model->frame, KIND_TUPLE, 1 + PORT_COUNT, 0, NULL);
    items[0] = describe(model->closure, KIND_CLOSURE, 0, PROCEDURE_POSITION, NULL);
    for (int port = 0; port < PORT_COUNT; port++) {
        const tensmith_tensor *input = model->inputs + port;
        items[1 + port] = describe(model->values[port], KIND_TENSOR, input->rank, input->dtype, input->data);
        memcpy(model->values[port] + VALUE_ITEMS, input->shape, (size_t)input->rank * SLOT_BYTES);
    }
    int status = finish(&model->state, ENTRY);
    for (int index = 0; !status && index < OUTPUT_COUNT; index++) {
        const int64_t *value = SLOTS(items[0]);
        if (value[VALUE_KIND] == KIND_TUPLE) value = SLOTS(value[VALUE_ITEMS + index]);
        Output *output = model->outputs + index;
        memcpy(output->shape, value + VALUE_ITEMS, (size_t)value[VALUE_COUNT] * SLOT_BYTES);
        status = reserve_output(model, index);
        if (!status && output->bytes) memcpy(output->memory, POINTER(value[VALUE_DATA]), (size_t)output->bytes);
    }
    enter(&model->state, SWEEP_POSITION);
    return status;
}

/* The interface */

Model *PUBLIC(create)(int threads) {
    if (threads < 0) return (void)fail("threads cannot be negative, but is %d", threads), NULL;
    if (check_cpu(TARGET_FEATURES, TARGET_VECTOR_BYTES))
        return say_more("; the model was compiled for %s", TARGET_NAME), NULL;
    Model *model = (Model *)zero_slots(sizeof(Model) / SLOT_BYTES + 1);
    Code code = {.image = ADDRESS(image), .vm_entry = VM_ENTRY, .program = ADDRESS(program),
                 .weights = ADDRESS(weights), .registers = ADDRESS(initial_registers),
                 .register_count = INITIAL_REGISTERS, .max_arguments = MAX_ARGUMENTS, .regions = ADDRESS(regions)};
    if (model && !open_state(&model->state, &code, threads ? threads : default_threads())) return model;
    free(model);
    return NULL;
}

int PUBLIC(input_count)(void) { return INPUT_COUNT; }

int PUBLIC(output_count)(void) { return OUTPUT_COUNT; }

const tensmith_info *PUBLIC(input_info)(int index) {
    for (int port = 0, seen = 0; port < PORT_COUNT; port++)
        if (ports[port].fallback < 0 && seen++ == index) return &ports[port].info;
    return (void)fail("there is no input %d: the model has %d", index, INPUT_COUNT), NULL;
}

const tensmith_info *PUBLIC(output_info)(int index) {
    if (0 <= index && index < OUTPUT_COUNT) return &results[index].info;
    return (void)fail("there is no output %d: the model has %d", index, OUTPUT_COUNT), NULL;
}

int PUBLIC(run)(Model *model, const tensmith_tensor *inputs, int count) {
    if (!model) return fail("the model is NULL");
    model->has_results = 0;
    if (count != INPUT_COUNT || (count && !inputs))
        return fail("the model takes %d input%s, but was given %d", INPUT_COUNT, INPUT_COUNT == 1 ? "" : "s", inputs ? count : 0);
    for (int port = 0; port < PORT_COUNT; port++) {
        const tensmith_info *info = &ports[port].info;
        tensmith_tensor fallback = {weights + larger(ports[port].fallback, 0), info->dtype, info->rank, info->shape};
        if (take_input(model, port, ports[port].fallback < 0 ? inputs++ : &fallback)) return -1;
    }
    int status = IS_STRAIGHT ? run_straight(model) : run_procedure(model);
    for (int index = 0; index < OUTPUT_COUNT; index++) free(model->outputs[index].retired), model->outputs[index].retired = NULL;
    model->has_results = !status;
    return status;
}

const tensmith_tensor *PUBLIC(output)(const Model *model, int index) {
    if (!PUBLIC(output_info)(index)) return NULL;
    if (model && model->has_results) return &model->outputs[index].tensor;
    return (void)fail("there are no outputs until a run succeeds"), NULL;
}

const char *PUBLIC(last_error)(void) { return last_error; }

void PUBLIC(destroy)(Model *model) {
    if (!model) return;
    close_state(&model->state);
    for (int index = 0; index < OUTPUT_COUNT; index++) free(model->outputs[index].memory);
    free(model);
}
