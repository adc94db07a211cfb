// Paged attention in CUDA C++, under the whole gate. One warp takes one head of one query.
//
//     kvgate header > kvgate.h
//     nvcc -O2 -arch=native -shared -Xcompiler -fPIC -I. examples/port.cu -o port.so
//     kvgate check port.so
//
// -DBUGGY plants a fault: a page's offset is computed in 32 bits.
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include "kvgate.h"

KVGATE_DECLARE("device=cuda dtypes=bfloat16 head_sizes=64,80,128,256 features=window,lse,cuda_graph")

constexpr int WARP = 32, PER_LANE = 256 / WARP, TILE = 64;

struct Rows {
    __nv_bfloat16 *data;
    int64_t strides[3];

    explicit Rows(const DLTensor *x)
        : data(static_cast<__nv_bfloat16 *>(x->data)), strides{x->strides[0], x->strides[1], x->strides[2]} {}

    __device__ __nv_bfloat16 *at(int64_t first, int64_t second, int64_t third = 0) const {
#ifdef BUGGY
        return data + uint32_t(first * strides[0]) % (1u << 31) + second * strides[1] + third * strides[2];
#else
        return data + first * strides[0] + second * strides[1] + third * strides[2];
#endif
    }
};

struct Step {
    Rows query, output, keys, values;
    float *lse;
    const int32_t *table, *starts, *lengths;
    int64_t table_stride;
    int seqs, ratio, size, page_size, window;
    float scale;
};

__device__ int sequence_of(int token, const int32_t *starts, int seqs) {
    int low = 0, high = seqs - 1;
    while (low < high) {
        int middle = (low + high) / 2;
        if (starts[middle + 1] <= token) low = middle + 1;
        else high = middle;
    }
    return low;
}

__global__ void attend(Step s) {
    int token = blockIdx.x, head = blockIdx.y, lane = threadIdx.x;
    if (token >= s.starts[s.seqs]) return;
    int seq = sequence_of(token, s.starts, s.seqs);
    int position = s.lengths[seq] - (s.starts[seq + 1] - token);
    const int32_t *pages = s.table + seq * s.table_stride;

    // Keys are summed a tile at a time, so that a long context loses no small terms.
    float peak = -INFINITY, total = 0, sum[PER_LANE] = {};
    for (int start = s.window ? max(0, position - s.window + 1) : 0; start <= position; start += TILE) {
        float before = peak, tile_total = 0, tile_sum[PER_LANE] = {};
        for (int at = start; at <= min(position, start + TILE - 1); at++) {
            int page = pages[at / s.page_size], offset = at % s.page_size;
            const __nv_bfloat16 *key = s.keys.at(page, offset, head / s.ratio);
            const __nv_bfloat16 *value = s.values.at(page, offset, head / s.ratio);
            float score = 0;
            for (int d = lane; d < s.size; d += WARP) score += float(s.query.at(token, head)[d]) * float(key[d]);
            for (int other = WARP / 2; other; other /= 2) score += __shfl_xor_sync(~0u, score, other);
            score = __fmul_rn(score, s.scale);
            float next = fmaxf(peak, score), decay = expf(peak - next), weight = expf(score - next);
            for (int i = 0; i < PER_LANE; i++)
                if (lane + i * WARP < s.size) tile_sum[i] = tile_sum[i] * decay + weight * float(value[lane + i * WARP]);
            tile_total = tile_total * decay + weight;
            peak = next;
        }
        float decay = expf(before - peak);
        for (int i = 0; i < PER_LANE; i++) sum[i] = sum[i] * decay + tile_sum[i];
        total = total * decay + tile_total;
    }
    for (int i = 0; i < PER_LANE; i++)
        if (lane + i * WARP < s.size) s.output.at(token, head)[lane + i * WARP] = total ? sum[i] / total : 0.0f;
    if (lane == 0) s.lse[int64_t(token) * gridDim.y + head] = peak + logf(total);
}

KVGATE_API const char *kvgate_forward(const KvgateBatch *batch) {
    auto tensor = [&](const char *name) { return kvgate_tensor(batch, name); };
    auto integers = [&](const char *name) { return static_cast<const int32_t *>(tensor(name)->data); };
    const int64_t *query = tensor("query")->shape, *cache = tensor("key_cache")->shape;
    Step step{Rows(tensor("query")), Rows(tensor("output")), Rows(tensor("key_cache")), Rows(tensor("value_cache")),
              static_cast<float *>(tensor("lse")->data),
              integers("block_table"), integers("query_start_loc"), integers("seq_lens"),
              tensor("block_table")->strides[0],
              int(tensor("seq_lens")->shape[0]), int(query[1] / cache[2]), int(query[2]), int(cache[1]),
              int(kvgate_number(batch, "window")), float(kvgate_number(batch, "scale"))};
    cudaSetDevice(tensor("query")->device.device_id);
    attend<<<dim3(query[0], query[1]), WARP, 0, static_cast<cudaStream_t>(batch->stream)>>>(step);
    cudaError_t error = cudaGetLastError();
    return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
