/* kvgate's C interface, version 1. Build a shared library, and run `kvgate check port.so`.
 *
 *     #include "kvgate.h"
 *
 *     KVGATE_DECLARE("dtypes=float32 page_sizes=16,544 features=window")
 *
 *     KVGATE_API const char *kvgate_forward(const KvgateBatch *batch) {
 *         const DLTensor *query = kvgate_tensor(batch, "query");
 *         ...
 *         return NULL;
 *     }
 *
 * A batch's fields are found by name, so new features leave this layout as it is.
 */
#ifndef KVGATE_H
#define KVGATE_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define KVGATE_VERSION 1

/* DLPack's tensor. If you have dlpack.h, include it before this file. */
#ifndef DLPACK_DLPACK_H_
enum { kDLInt = 0, kDLUInt = 1, kDLFloat = 2, kDLBfloat = 4, kDLBool = 6 };
enum { kDLFloat8_e4m3fn = 10, kDLFloat8_e4m3fnuz = 11, kDLFloat8_e5m2 = 12 };
typedef struct { int32_t device_type, device_id; } DLDevice;
typedef struct { uint8_t code, bits; uint16_t lanes; } DLDataType;
typedef struct {
    void *data;
    DLDevice device;
    int32_t ndim;
    DLDataType dtype;
    int64_t *shape, *strides; /* strides count elements */
    uint64_t byte_offset;     /* always 0 here */
} DLTensor;
#endif

typedef struct {
    const char *name;
    const DLTensor *tensor; /* a field is a tensor, a text or a number */
    const char *text;
    double number;
} KvgateField;

/* A batch, and all that it points to, lasts until the call returns. Tensors' data lasts for the step. */
typedef struct {
    const KvgateField *fields;
    int64_t count;
    void *stream; /* with device=cuda, the cudaStream_t to launch on */
} KvgateBatch;

static inline KvgateField kvgate_field(const KvgateBatch *batch, const char *name) {
    KvgateField absent = {name, NULL, NULL, 0};
    for (int64_t index = 0; index < batch->count; index++)
        if (strcmp(batch->fields[index].name, name) == 0) return batch->fields[index];
    return absent;
}

/* A field that is off or absent gives NULL, or 0. */
static inline const DLTensor *kvgate_tensor(const KvgateBatch *batch, const char *name) {
    return kvgate_field(batch, name).tensor;
}
static inline const char *kvgate_text(const KvgateBatch *batch, const char *name) {
    return kvgate_field(batch, name).text;
}
static inline double kvgate_number(const KvgateBatch *batch, const char *name) {
    return kvgate_field(batch, name).number;
}

#ifdef __cplusplus
#define KVGATE_API extern "C" __attribute__((visibility("default")))
#else
#define KVGATE_API __attribute__((visibility("default")))
#endif

/* Use this once in a library. Its text declares the capabilities, as NAME=VALUE,VALUE with spaces
 * between them. The values of a repeated name add up. Add device=cuda to get tensors on a GPU. For
 * an operation with capabilities of its own, add its name, as in operation=causal_conv. */
#define KVGATE_DECLARE(capabilities)                                   \
    KVGATE_API int32_t kvgate_version(void) { return KVGATE_VERSION; } \
    KVGATE_API const char *kvgate_capabilities(void) { return capabilities; }

/* For each method that a backend in Python would have, define a function kvgate_METHOD. It finds the
 * fields of the method's batch, and a tensor to fill for each of the method's results. It returns
 * NULL, or a message if it failed. These are the functions of attention and of its cache:
 *
 *   kvgate_update_cache, kvgate_rope_and_update_cache
 *   kvgate_forward, kvgate_fused_step    fill output, and lse if it is declared
 *   kvgate_copy_pages                    also gets pairs
 *   kvgate_plan                          fills plan: 1 MiB of bytes, which later calls get back
 *   kvgate_indexer_logits, kvgate_indexer_topk, kvgate_compress    fill result
 *
 * The two merges get only these fields, and fill output and lse:
 *
 *   kvgate_merge_states                  gets output_a, lse_a, output_b and lse_b
 *   kvgate_merge_ranks                   gets outputs, lses and base_2
 *
 * An operation with capabilities of its own is declared as operation=NAME, where kvgate.NAME is its
 * Python module. Each method of kvgate.NAME.Backend is then a function kvgate_METHOD. It gets the
 * fields of kvgate.NAME.Batch, and fills what the method would return, such as output.
 *
 * kvgate_unsupported gets the numbers and texts of a case, and returns a reason to refuse it, or NULL.
 *
 * A library is refused if it exports any other name that starts with kvgate, or the function of an
 * operation that it does not declare.
 */
typedef const char *KvgateFunction(const KvgateBatch *batch);

#endif
