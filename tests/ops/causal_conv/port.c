/* The convolution in fp32, through kvgate.h. With -DBUGGY it ignores has_initial_state. */
#include <math.h>

#include "kvgate.h"

KVGATE_DECLARE("operation=causal_conv dtypes=float32 dims=8 widths=2,4 features=bias,silu")

#define AT(type, tensor, i) ((type *)(tensor)->data + (i) * (tensor)->strides[0])

static const char *convolve(const KvgateBatch *batch) {
    const DLTensor *x = kvgate_tensor(batch, "x"), *output = kvgate_tensor(batch, "output");
    const DLTensor *weight = kvgate_tensor(batch, "weight"), *bias = kvgate_tensor(batch, "bias");
    const DLTensor *pool = kvgate_tensor(batch, "conv_state");
    const DLTensor *slots = kvgate_tensor(batch, "state_indices");
    const DLTensor *starts = kvgate_tensor(batch, "query_start_loc");
    const DLTensor *resumes = kvgate_tensor(batch, "has_initial_state");
    int64_t columns = pool->shape[2], step = pool->strides[2];
#ifdef BUGGY
    resumes = NULL;
#endif
    for (int64_t seq = 0; seq < slots->shape[0]; seq++) {
        int64_t slot = *AT(int32_t, slots, seq);
        int64_t start = starts ? *AT(int32_t, starts, seq) : seq;
        int64_t stop = starts ? *AT(int32_t, starts, seq + 1) : seq + 1;
        if (slot == kvgate_number(batch, "pad_slot_id") || start == stop) continue;
        for (int64_t channel = 0; channel < x->shape[1]; channel++) {
            float *state = AT(float, pool, slot) + channel * pool->strides[1];
            const float *taps = AT(float, weight, channel);
            if (resumes && !*AT(uint8_t, resumes, seq))
                for (int64_t j = 0; j < columns; j++) state[j * step] = 0;
            for (int64_t token = start; token < stop; token++) {
                float input = AT(float, x, token)[channel];
                float y = (bias ? *AT(float, bias, channel) : 0) + input * taps[columns];
                for (int64_t j = 0; j < columns; j++) {
                    y += state[j * step] * taps[j];
                    state[j * step] = j + 1 < columns ? state[(j + 1) * step] : input;
                }
                if (kvgate_number(batch, "silu")) y /= 1 + expf(-y);
                AT(float, output, token)[channel] = y;
            }
        }
    }
    return NULL;
}

KVGATE_API const char *kvgate_conv_prefill(const KvgateBatch *batch) { return convolve(batch); }
KVGATE_API const char *kvgate_conv_decode(const KvgateBatch *batch) { return convolve(batch); }
