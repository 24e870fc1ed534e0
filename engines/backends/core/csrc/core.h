// The C core: the decoder's operations for CPUs. Nothing here knows of Python or torch.
//
// Every output is computed by one thread, in an order fixed by its own row and position. So a
// row's bits don't depend on the other rows, on the thread count or on the width of the vectors.
// The compiler must not fuse or reorder floating-point arithmetic on its own (see setup.py).
#ifndef RINGLET_CORE_H
#define RINGLET_CORE_H

#include <stddef.h>
#include <stdint.h>

#include "delta_net.h"
#include "formats.h"

enum {
    PAGE_TOKENS = 16,  // positions in a KV page
    MAX_HEAD_DIM = 576,  // latent attention's
    MAX_SIGMOID_EXPERTS = 1024,
};

static inline int ceil_div(int a, int b) { return (a + b - 1) / b; }
static inline int min_int(int a, int b) { return a < b ? a : b; }

// The rows of a batch that belong to one sequence.
typedef struct { int32_t first_row, rows, position, first_page; } Span;

typedef struct {
    const float *qkv;  // [rows][row_heads][head_dim]: the queries, the keys and the values
    void *cache;       // [page][kv_head]{keys [padded dim][PAGE_TOKENS], values [PAGE_TOKENS][padded dim]}
    const Span *spans;
    const int32_t *pages;  // every span's page numbers, end to end
    float *out;            // [rows][heads][head_dim]
    int span_count, heads, kv_heads, head_dim;
    int half;    // the cache holds f16, not f32
    int window;  // positions that a query sees, its own included; 0 for all
    float scale;
    float cap;  // scores go through cap * tanh(score / cap); 0 for none
    int keys_are_values;  // neither the rows nor the cache have values of their own
    int borrows_kv;       // the rows are queries alone: another layer has written the cache
    const float *sinks;   // [heads], or NULL: a score that joins each softmax and has no value
} Attention;

static inline int kv_vectors(const Attention *a) { return a->keys_are_values ? 1 : 2; }
static inline int row_heads(const Attention *a) { return a->heads + (a->borrows_kv ? 0 : kv_vectors(a) * a->kv_heads); }

// How a row's experts are chosen and weighted, from the router's logits.
typedef struct {
    int experts, chosen;
    int normalize;  // the chosen ones' weights sum to 1, before `scales`
    int sigmoid;    // each expert's score is its own sigmoid, not a softmax over all
    // Experts come only from the `chosen_groups` groups whose two best have the largest sum.
    int groups, chosen_groups;
    const float *choice_bias;  // [experts], or NULL: with `sigmoid`, it adds to the choice but not to the weight
    const float *scales;       // [experts], or NULL
} Router;

typedef struct {
    const uint8_t *gate_up, *down;  // each a stack of all the experts' matrices
    const float *x;                 // [rows][width]
    float *logits;                  // [rows][experts], from the router; they are used up
    float *out;                     // [rows][width]
    Format gate_up_format, down_format;
    int rows, width, mlp_width;
    Router router;
    int gelu;
    float limit, alpha;  // of gpt-oss's clamped activation; 0 for none
    const float *gate_up_bias, *down_bias;  // [experts][outputs], or NULL
} Experts;

// One adapter's update to one linear layer, in one block of memory. Each patch is some of the outputs,
// with its own A and B. After the patches come a float scale for each of `rank`, and at `weights_at`
// the strips: of every A stacked, and then of each B.
typedef struct { int32_t first_output, outputs, rank; } Patch;
typedef struct { int32_t format, inputs, outputs, rank, weights_at, patch_count; Patch patches[]; } LowRank;

// The rows that use an update, each at most once. After them comes its float share in each.
typedef struct { int32_t count, rows[]; } Users;
typedef struct { const LowRank *update; const Users *users; } Term;

typedef struct Core Core;  // an instruction set, threads and scratch space; one caller at a time

const char *core_instruction_set(int rank);  // those this CPU runs, fastest first; then NULL
Core *core_open(const char *instruction_set, int threads);  // NULL if it can't be had
void core_close(Core *core);

// out[rows][inputs] = the matrix's row for each token.
void core_embed(Format format, const uint8_t *weights, const int32_t *tokens, float *out, int rows, int inputs);
// out[rows][outputs] = x[rows][inputs] @ weights.T (+ add, unless NULL). Nonzero: out of memory.
int core_linear(Core *core, Format format, const uint8_t *weights, const float *x, const float *add,
                float *out, int rows, int inputs, int outputs);
// Each of a row's first `pieces` runs of `width` is normed, and multiplied by its own weights.
void core_rms_norm(Core *core, const float *x, const float *weight, float *out, int rows, int row_width,
                   int pieces, int width, float epsilon);
// out[rows][width] = silu(gate) * up, or tanh's GELU, where a row of x is the gate and then up.
void core_gate(Core *core, const float *x, float *out, int rows, int width, int gelu);
// x[rows][width] *= sigmoid(gates[rows][gate_width]), where `gate_width` is `width` or 1.
void core_sigmoid_gate(Core *core, float *x, const float *gates, int rows, int width, int gate_width);
// x = cap * tanh(x / cap)
void core_soft_cap(Core *core, float *x, int rows, int width, float cap);
// out[row] = scale * {cos[pairs], sin[pairs]} of (position + row) times the frequencies.
void core_rotation(const float *frequencies, float *out, int position, int rows, int pairs, float scale);
// Rotates the first 2 * `pairs` dimensions of each row's first `heads` heads, in place.
void core_rope(Core *core, float *x, const float *rotation, int rows, int width, int heads, int head_dim, int pairs);

// Takes each span's state through its segments, which have `rows` rows in all.
void core_delta_net(Core *core, const DeltaNet *net, int rows);
double core_delta_work(const DeltaNet *net, int rows);  // about how many multiply-adds that takes

// out = the weighted sum of each row's chosen experts. Nonzero: out of memory.
int core_experts(Core *core, const Experts *experts);
// Its first and last steps, with the same bits, for a caller that runs the experts one at a time.
// `choices` and `weights` are [rows][chosen], and `outputs` is [rows][chosen][width].
void core_route(Core *core, const Router *router, float *logits, int32_t *choices, float *weights, int rows);
void core_mix(Core *core, const float *outputs, const float *weights, float *out, int rows, int chosen, int width);
// out[count][rows][outputs] = x[count][rows][inputs], each by its own matrix of a stack. Nonzero: out of memory.
int core_stacked_linear(Core *core, Format format, const uint8_t *weights, const float *x, float *out, int count,
                        int rows, int inputs, int outputs);
// out[row] += share * scale * B @ A @ x[row], for each term in turn. Nonzero: out of memory.
int core_low_rank(Core *core, const float *x, float *out, const Term *terms, int count);
// Stores the batch's keys and values in their pages, then attends causally.
void core_attend(Core *core, const Attention *attention);
double core_attention_work(const Attention *attention);  // about how many multiply-adds that takes
size_t core_page_bytes(const Attention *attention);      // of one page of its cache
// Quantizes weights[panels * PANEL][groups * GROUP] to Q8 or Q4 blocks.
void core_quantize(Core *core, Format format, const float *weights, uint8_t *out, int panels, int groups);

#endif
