/* Runs an exported model on files of raw elements, and times it.
 *
 *     tensmith compile model.onnx --library
 *     cc examples/run_library.c -I. -L. -lmodel -Wl,-rpath,'$ORIGIN' -pthread -o run_library
 *     ./run_library THREADS RUNS FILE SHAPE [FILE SHAPE ...]      # a shape is like 1x3x224x224
 *
 * It prints each run's milliseconds, and writes the outputs to output-0.bin, output-1.bin and so on.
 */

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

enum { MAX_INPUTS = 16, MAX_RANK = 8 };

static void stop(const char *what, const char *why) {
    fprintf(stderr, "%s: %s\n", what, why);
    exit(1);
}

static size_t bytes_of(const tensmith_tensor *tensor) {
    size_t bytes = tensmith_dtype_bytes(tensor->dtype);
    for (int axis = 0; axis < tensor->rank; axis++) bytes *= (size_t)tensor->shape[axis];
    return bytes;
}

static tensmith_tensor read_input(int index, const char *path, char *text, int64_t *shape) {
    const tensmith_info *info = model_input_info(index);
    if (!info) stop(path, model_last_error());
    tensmith_tensor tensor = {NULL, info->dtype, 0, shape};
    for (; *text && tensor.rank < MAX_RANK; text += *text == 'x') shape[tensor.rank++] = strtoll(text, &text, 10);
    void *data = malloc(bytes_of(&tensor) + 1);
    FILE *file = fopen(path, "rb");
    if (!data || !file || fread(data, 1, bytes_of(&tensor), file) != bytes_of(&tensor)) stop(path, "cannot read");
    fclose(file);
    tensor.data = data;
    return tensor;
}

static double milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

int main(int argc, char **argv) {
    tensmith_tensor inputs[MAX_INPUTS];
    int64_t shapes[MAX_INPUTS][MAX_RANK];
    int count = (argc - 3) / 2;
    if (argc < 3 || count > MAX_INPUTS) stop("usage", "run_library THREADS RUNS FILE SHAPE [FILE SHAPE ...]");
    for (int i = 0; i < count; i++) inputs[i] = read_input(i, argv[3 + 2 * i], argv[4 + 2 * i], shapes[i]);

    model_model *model = model_create(atoi(argv[1]));
    if (!model) stop("create", model_last_error());
    for (int run = 0; run < atoi(argv[2]); run++) {
        double start = milliseconds();
        if (model_run(model, inputs, count)) stop("run", model_last_error());
        printf("%.4f\n", milliseconds() - start);
    }

    for (int i = 0; i < model_output_count(); i++) {
        const tensmith_tensor *output = model_output(model, i);
        if (!output) stop("output", model_last_error());
        char path[32];
        snprintf(path, sizeof path, "output-%d.bin", i);
        FILE *file = fopen(path, "wb");
        if (!file || fwrite(output->data, 1, bytes_of(output), file) != bytes_of(output) || fclose(file))
            stop(path, "cannot write");
    }
    model_destroy(model);
    for (int i = 0; i < count; i++) free((void *)inputs[i].data);
    return 0;
}
