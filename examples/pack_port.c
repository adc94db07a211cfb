/* Paged attention in C, gated through files.
 *
 *     kvgate export --out pack --declare dtypes=float32 --declare features=window
 *     cc -O2 examples/pack_port.c -lm -o port      # -DBUGGY plants a fault
 *     ./port pack/[a-z]*.in.safetensors
 *     kvgate verify pack
 *
 * A safetensors file is an 8-byte length, that much JSON, and the tensors' bytes. kvgate writes the
 * JSON without spaces, so a string search is enough of a parser. This assumes a little-endian host.
 */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { char *header, *data; } File;
typedef struct { void *data; long shape[4]; } Tensor;

static void *need(void *pointer, const char *what) {
    if (!pointer) { fprintf(stderr, "port: cannot get %s\n", what); exit(1); }
    return pointer;
}

static char *take(FILE *stream, size_t size) {
    char *bytes = need(calloc(size + 1, 1), "memory");
    return need(fread(bytes, 1, size, stream) == size ? bytes : NULL, "the whole file");
}

static File load(const char *path) {
    FILE *stream = need(fopen(path, "rb"), path);
    fseek(stream, 0, SEEK_END);
    size_t size = ftell(stream);
    rewind(stream);
    uint64_t *length = (uint64_t *)take(stream, 8);
    File file = {take(stream, *length), NULL};
    file.data = take(stream, size - 8 - *length);
    free(length);
    fclose(stream);
    return file;
}

static Tensor find(File file, const char *name) {
    char quoted[64];
    snprintf(quoted, sizeof quoted, "\"%s\":", name);
    char *entry = need(strstr(file.header, quoted), name);
    Tensor t = {file.data + atol(strstr(entry, "\"data_offsets\":[") + 16), {0}};
    sscanf(strstr(entry, "\"shape\":[") + 9, "%ld,%ld,%ld,%ld", t.shape, t.shape + 1, t.shape + 2, t.shape + 3);
    return t;
}

static void attend(File file, float *output) {
    Tensor query = find(file, "query"), keys = find(file, "key_cache"), table = find(file, "block_table");
    const float *values = find(file, "value_cache").data, scale = *(float *)find(file, "scale").data;
    const int32_t *starts = find(file, "query_start_loc").data, *lengths = find(file, "seq_lens").data;
    const int32_t window = *(int32_t *)find(file, "window").data;
    long heads = query.shape[1], size = query.shape[2], page_size = keys.shape[1], kv_heads = keys.shape[2];
    double *sum = need(malloc(size * sizeof *sum), "memory");

    for (long seq = 0; seq < table.shape[0]; seq++)
        for (long token = starts[seq]; token < starts[seq + 1]; token++)
            for (long head = 0; head < heads; head++) {
                const int32_t *pages = (int32_t *)table.data + seq * table.shape[1];
                const float *q = (float *)query.data + (token * heads + head) * size;
                long position = lengths[seq] - (starts[seq + 1] - token);
                long first = window && position >= window ? position - window + 1 : 0;
#ifdef BUGGY
                first += first % page_size == page_size - 1 && first < position;
#endif
                double peak = -INFINITY, total = 0;
                memset(sum, 0, size * sizeof *sum);
                for (long key = first; key <= position; key++) {
                    long slot = pages[key / page_size] * page_size + key % page_size;
                    long at = (slot * kv_heads + head / (heads / kv_heads)) * size;
                    double score = 0;
                    for (long d = 0; d < size; d++) score += (double)q[d] * ((float *)keys.data)[at + d];
                    double next = fmax(peak, score * scale);
                    double decay = exp(peak - next), weight = exp(score * scale - next);
                    for (long d = 0; d < size; d++) sum[d] = sum[d] * decay + weight * values[at + d];
                    total = total * decay + weight, peak = next;
                }
                for (long d = 0; d < size; d++)
                    output[(token * heads + head) * size + d] = total ? sum[d] / total : 0;
            }
    free(sum);
}

int main(int count, char **paths) {
    for (int index = 1; index < count; index++) {
        File file = load(paths[index]);
        Tensor output = find(file, "output"); /* it arrives poisoned */
        attend(file, output.data);

        char header[160], path[4096];
        long *n = output.shape, bytes = 4 * n[0] * n[1] * n[2];
        uint64_t length = snprintf(header, sizeof header,
            "{\"output\":{\"dtype\":\"F32\",\"shape\":[%ld,%ld,%ld],\"data_offsets\":[0,%ld]}}",
            n[0], n[1], n[2], bytes);
        int stem = strlen(paths[index]) - strlen("in.safetensors");
        snprintf(path, sizeof path, "%.*sout.safetensors", stem, paths[index]);
        FILE *stream = need(fopen(path, "wb"), path);
        fwrite(&length, 8, 1, stream), fputs(header, stream), fwrite(output.data, 1, bytes, stream);
        need(fclose(stream) ? NULL : path, "the output written");
        free(file.header), free(file.data);
    }
    return 0;
}
