/* Paged attention in C, under the whole gate.
 *
 *     kvgate header > kvgate.h
 *     cc -O2 -g -shared -fPIC -I. examples/port.c -lm -o port.so      # -DBUGGY plants a fault
 *     kvgate check port.so
 */
#include <math.h>

#include "kvgate.h"

#define MAX_HEAD_SIZE 1024

KVGATE_DECLARE("dtypes=float32 features=window,softcap,lse")

/* One head of one token. Tensors may have any strides, but their channels are adjacent. */
static float *row(const DLTensor *x, int64_t token, int64_t head) {
    return (float *)x->data + token * x->strides[0] + head * x->strides[1];
}

static float *cached(const DLTensor *cache, int64_t page, int64_t offset, int64_t head) {
    return row(cache, page, offset) + head * cache->strides[2];
}

static void write_rows(const DLTensor *rows, const DLTensor *cache, const DLTensor *slot_mapping) {
    const int64_t *slots = slot_mapping->data, page_size = cache->shape[1];
    for (int64_t token = 0; token < slot_mapping->shape[0]; token++)
        for (int64_t head = 0; head < rows->shape[1] && slots[token] >= 0; head++)
            memcpy(cached(cache, slots[token] / page_size, slots[token] % page_size, head),
                   row(rows, token, head), rows->shape[2] * sizeof(float));
}

KVGATE_API const char *kvgate_update_cache(const KvgateBatch *batch) {
    const DLTensor *slots = kvgate_tensor(batch, "slot_mapping");
    write_rows(kvgate_tensor(batch, "key"), kvgate_tensor(batch, "key_cache"), slots);
    write_rows(kvgate_tensor(batch, "value"), kvgate_tensor(batch, "value_cache"), slots);
    return NULL;
}

typedef struct {
    const DLTensor *keys, *values;
    int64_t window;
    double scale, softcap;
} Layer;

/* Online softmax for one head of one query. Returns its LSE. */
static double attend(Layer layer, const int32_t *pages, int64_t position, int64_t kv_head,
                     const float *query, float *output) {
    int64_t page_size = layer.keys->shape[1], size = layer.keys->shape[3];
    int64_t first = layer.window && position >= layer.window ? position - layer.window + 1 : 0;
#ifdef BUGGY
    first += first % page_size == page_size - 1 && first < position;
#endif
    double peak = -INFINITY, total = 0, sum[MAX_HEAD_SIZE];
    memset(sum, 0, size * sizeof *sum);
    for (int64_t at = first; at <= position; at++) {
        const float *key = cached(layer.keys, pages[at / page_size], at % page_size, kv_head);
        const float *value = cached(layer.values, pages[at / page_size], at % page_size, kv_head);
        double score = 0;
        for (int64_t d = 0; d < size; d++) score += (double)query[d] * key[d];
        score *= layer.scale;
        if (layer.softcap) score = layer.softcap * tanh(score / layer.softcap);
        double next = fmax(peak, score), decay = exp(peak - next), weight = exp(score - next);
        for (int64_t d = 0; d < size; d++) sum[d] = sum[d] * decay + weight * value[d];
        total = total * decay + weight;
        peak = next;
    }
    for (int64_t d = 0; d < size; d++) output[d] = total ? sum[d] / total : 0;
    return peak + log(total);
}

KVGATE_API const char *kvgate_forward(const KvgateBatch *batch) {
    const DLTensor *query = kvgate_tensor(batch, "query"), *output = kvgate_tensor(batch, "output");
    const DLTensor *table = kvgate_tensor(batch, "block_table"), *lse = kvgate_tensor(batch, "lse");
    const int32_t *starts = kvgate_tensor(batch, "query_start_loc")->data;
    const int32_t *lengths = kvgate_tensor(batch, "seq_lens")->data;
    Layer layer = {kvgate_tensor(batch, "key_cache"), kvgate_tensor(batch, "value_cache"),
                   kvgate_number(batch, "window"), kvgate_number(batch, "scale"),
                   kvgate_number(batch, "softcap")};
    int64_t heads = query->shape[1], ratio = heads / layer.keys->shape[2];
    if (query->shape[2] > MAX_HEAD_SIZE) return "the heads are too large";

    for (int64_t seq = 0; seq < table->shape[0]; seq++) {
        const int32_t *pages = (int32_t *)table->data + seq * table->strides[0];
        for (int64_t token = starts[seq]; token < starts[seq + 1]; token++) {
            int64_t position = lengths[seq] - (starts[seq + 1] - token);
            for (int64_t head = 0; head < heads; head++)
                *row(lse, token, head) = attend(layer, pages, position, head / ratio,
                                                row(query, token, head), row(output, token, head));
        }
    }
    return NULL;
}
