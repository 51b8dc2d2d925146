/* A model that Tensmith compiled for @TARGET@.
 *
@SIGNATURE@
 *
 * One thread at a time may use a model. To run on several at once, create one for each: they share
 * the weights and the worker threads.
 */

#ifndef TENSMITH_MODEL_@NAME@_H
#define TENSMITH_MODEL_@NAME@_H

#include <stdint.h>

#ifndef TENSMITH_TYPES_1
#define TENSMITH_TYPES_1

typedef enum {
@DTYPES@
} tensmith_dtype;

static inline int tensmith_dtype_bytes(tensmith_dtype dtype) {
    static const int bytes[] = {@DTYPE_BYTES@};
    return bytes[dtype];
}

/* Dense and row-major, and aligned to one element. A boolean is a byte that holds 0 or 1. */
typedef struct {
    const void *data;
    tensmith_dtype dtype;
    int rank;
    const int64_t *shape;
} tensmith_tensor;

/* An input or an output. A size that is bound at each run is -1, and has a name; other names are NULL. */
typedef struct {
    const char *name;
    tensmith_dtype dtype;
    int rank;
    const int64_t *shape;
    const char *const *size_names;
} tensmith_info;

#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef struct @NAME@_model @NAME@_model;

/* Checks the CPU, and starts the threads: `threads` with the caller, or for 0 one a core. NULL on failure. */
@NAME@_model *@NAME@_create(int threads);

int @NAME@_input_count(void);
int @NAME@_output_count(void);

/* NULL if there is no such index. */
const tensmith_info *@NAME@_input_info(int index);
const tensmith_info *@NAME@_output_info(int index);

/* Takes every input, in order, and copies none. Gives 0, or -1 on a failure that leaves the model usable. */
int @NAME@_run(@NAME@_model *model, const tensmith_tensor *inputs, int count);

/* A result of the last run, or NULL if that failed. It lasts until the next run, to which it may be an input. */
const tensmith_tensor *@NAME@_output(const @NAME@_model *model, int index);

/* Why this thread's last failed call failed. */
const char *@NAME@_last_error(void);

/* Frees everything. The last model to go also ends the threads. NULL is harmless. */
void @NAME@_destroy(@NAME@_model *model);

#ifdef __cplusplus
}
#endif

#endif
