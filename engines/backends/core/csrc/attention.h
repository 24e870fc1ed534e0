// Causal attention over pages, with a running softmax. Part of kernels.h.
//
// A page's keys are stored with a position in each lane, and its values with a dimension in each
// lane, so neither product needs a horizontal sum. The softmax is updated at fixed positions, every
// RUN_TOKENS, which makes a query's result the same in any batch.
//
// In q8, each position has a scale for each GROUP of dimensions, so no row's levels depend on another row.
// The scales stay out of the inner loops: they multiply a group's sum of a score, and a value's weight.

enum { RUN_PAGES = 4, RUN_TOKENS = RUN_PAGES * PAGE_TOKENS };

// Widening levels costs twice what widening f16 does. So where half a tile's vectors still make a group,
// twice the queries share that work.
enum { Q8_QUERIES = TILE_VECS * LANES >= 2 * GROUP ? 2 * TILE_QUERIES : TILE_QUERIES };

INLINE int tile_vecs(int queries) { return queries > TILE_QUERIES ? (TILE_VECS + 1) / 2 : TILE_VECS; }

typedef struct {
    float q[MAX_HEAD_DIM], out[MAX_HEAD_DIM];
    float weights[RUN_TOKENS];  // this run's scores, and then their exponentials
    float total[LANES], largest;
    int start, end;  // the positions that it sees
} Query;

INLINE int padded_dim(const Attention *a) { return ceil_div(a->head_dim, LANES) * LANES; }

// One KV head's keys, and then its values, in the sequence's `index`th page.
INLINE char *page_of(const Attention *a, const Span *span, int index, int kv_head) {
    const size_t bytes = kv_vectors(a) * kv_bytes(a->kv_type, padded_dim(a));
    return (char *)a->cache + ((size_t)a->pages[span->first_page + index] * a->kv_heads + kv_head) * bytes;
}

INLINE vec load_kv(KvType type, const char *page, int at) {
    if (type == KV_Q8) return v_load_i8((const int8_t *)page + at);
    return type == KV_F16 ? v_load_f16((const uint16_t *)page + at) : v_load((const float *)page + at);
}

// The scales of one group, at each position of a page's keys or values.
INLINE uint16_t *kv_scales(const char *levels, int dim, int group) {
    return (uint16_t *)(levels + PAGE_TOKENS * dim) + group * PAGE_TOKENS;
}

// Stores a position's key or value as q8. Its levels start at `first`, and lie `step` apart.
static void store_q8(const Attention *a, const float *x, char *levels, int lane, int first, int step) {
    const int dim = padded_dim(a);
    for (int d = 0; d < dim; d += GROUP) {
        const vec halves[2] = {v_load_some(x + d, a->head_dim - d),
                               d + LANES < dim ? v_load_some(x + d + LANES, a->head_dim - d - LANES) : v_set(0)};
        const float largest = v_largest(v_max(v_abs(halves[0]), v_abs(halves[1])));
        uint16_t stored[LANES];
        v_store_f16(stored, v_min(v_set(largest / 127), v_set(65504)));
        kv_scales(levels, dim, d / GROUP)[lane] = stored[0];
        const vec scale = v_max(v_load_f16(stored), v_set(1e-30f));
        int8_t rounded[GROUP];
        for (int h = 0; h < 2; h++) v_store_i8(rounded + h * LANES, v_round(v_clamp(v_div(halves[h], scale), -127, 127)));
        for (int i = 0; i < min_int(GROUP, dim - d); i++) ((int8_t *)levels)[first + (d + i) * step] = rounded[i];
    }
}

static void store_kv(const Attention *a, const Span *span, int kv_head) {
    const int dim = padded_dim(a);
    for (int row = 0; row < span->rows; row++) {
        const int position = span->position + row, lane = position % PAGE_TOKENS;
        const size_t first_head = (size_t)(span->first_row + row) * row_heads(a);
        const float *key = a->qkv + (first_head + a->heads + kv_head) * a->head_dim;
        const float *value = a->keys_are_values ? key : key + a->kv_heads * a->head_dim;
        char *page = page_of(a, span, position / PAGE_TOKENS, kv_head);
        if (a->kv_type == KV_Q8) {
            store_q8(a, key, page, lane, lane, PAGE_TOKENS);
            if (!a->keys_are_values) store_q8(a, value, page + kv_bytes(KV_Q8, dim), lane, lane * dim, 1);
            continue;
        }
        for (int d = 0; d < dim; d += LANES) {
            const vec k = v_load_some(key + d, a->head_dim - d), v = v_load_some(value + d, a->head_dim - d);
            const int key_at = d * PAGE_TOKENS + lane, value_at = (PAGE_TOKENS + lane) * dim + d;
            if (a->kv_type == KV_F16) {
                uint16_t keys[LANES];
                v_store_f16(keys, v_clamp(k, -65504, 65504));
                if (!a->keys_are_values) v_store_f16((uint16_t *)page + value_at, v_clamp(v, -65504, 65504));
                for (int i = 0; i < LANES; i++) ((uint16_t *)page)[key_at + i * PAGE_TOKENS] = keys[i];
            } else {
                float keys[LANES];
                v_store(keys, k);
                if (!a->keys_are_values) v_store((float *)page + value_at, v);
                for (int i = 0; i < LANES; i++) ((float *)page)[key_at + i * PAGE_TOKENS] = keys[i];
            }
        }
    }
}

typedef struct {
    const char *pages[RUN_PAGES];
    const char *next[RUN_PAGES];  // the pages to fetch while these are used
    const char *values[RUN_PAGES];  // [PAGE_TOKENS][dim] of each
    int first, dim;
    int values_at;  // the byte at which a page's values start, or 0 if it has only keys
    float cap;
} Run;

// Which of the run's positions the query sees.
INLINE int seen_from(const Query *query, const Run *run) { return query->start > run->first ? query->start - run->first : 0; }
INLINE int seen_to(const Query *query, const Run *run) { return min_int(RUN_TOKENS, query->end - run->first); }

// Fetches the next run's counterpart of the vector at `at`, in the keys or values that start at byte `from`.
INLINE void fetch_kv(KvType type, const Run *run, int page, int from, int at) {
    PREFETCH(run->next[page] + from + at * kv_item_bytes(type));
}

INLINE int vecs_in_line(KvType type) { return CACHE_LINE / LANES / kv_item_bytes(type); }

INLINE void score_q8(int count, Query *queries, const Run *run) {
    const int vecs = tile_vecs(count);
    for (int page = 0; page < RUN_PAGES; page += vecs) {
        for (int first = 0; first < run->dim; first += GROUP) {
            vec sums[Q8_QUERIES][TILE_VECS];
            UNROLL for (int i = 0; i < count; i++) UNROLL for (int p = 0; p < vecs; p++) sums[i][p] = v_set(0);
            for (int line = first; line < min_int(first + GROUP, run->dim); line += vecs_in_line(KV_Q8)) {
                UNROLL for (int p = 0; p < vecs; p++) fetch_kv(KV_Q8, run, page + p, 0, line * PAGE_TOKENS);
                UNROLL for (int k = 0; k < vecs_in_line(KV_Q8); k++) UNROLL for (int p = 0; p < vecs; p++) {
                    const vec keys = load_kv(KV_Q8, run->pages[page + p], (line + k) * PAGE_TOKENS);
                    UNROLL for (int i = 0; i < count; i++) sums[i][p] = v_fma(keys, v_set(queries[i].q[line + k]), sums[i][p]);
                }
            }
            UNROLL for (int p = 0; p < vecs; p++) {
                const vec scales = v_load_f16(kv_scales(run->pages[page + p], run->dim, first / GROUP));
                PREFETCH(kv_scales(run->next[page + p], run->dim, first / GROUP));
                UNROLL for (int i = 0; i < count; i++) {
                    float *scores = queries[i].weights + (page + p) * PAGE_TOKENS;
                    v_store(scores, v_fma(sums[i][p], scales, first ? v_load(scores) : v_set(0)));
                }
            }
        }
    }
}

INLINE void score(KvType type, int count, Query *queries, const Run *run) {
    for (int page = 0; page < RUN_PAGES; page += TILE_VECS) {
        vec sums[TILE_QUERIES][TILE_VECS];
        UNROLL for (int i = 0; i < count; i++) UNROLL for (int p = 0; p < TILE_VECS; p++) sums[i][p] = v_set(0);
        for (int d = 0; d < run->dim; d++) {
            UNROLL for (int p = 0; p < TILE_VECS; p++) {
                const vec keys = load_kv(type, run->pages[page + p], d * PAGE_TOKENS);
                if (d % vecs_in_line(type) == 0) fetch_kv(type, run, page + p, 0, d * PAGE_TOKENS);
                UNROLL for (int i = 0; i < count; i++) sums[i][p] = v_fma(keys, v_set(queries[i].q[d]), sums[i][p]);
            }
        }
        UNROLL for (int i = 0; i < count; i++) UNROLL for (int p = 0; p < TILE_VECS; p++)
            v_store(queries[i].weights + (page + p) * PAGE_TOKENS, sums[i][p]);
    }
}

INLINE void update_softmax(Query *query, const Run *run) {
    const int dim = run->dim;
    if (run->cap)
        for (int t = 0; t < RUN_TOKENS; t += LANES) v_store(query->weights + t, v_soft_cap(v_load(query->weights + t), run->cap));
    for (int t = 0; t < seen_from(query, run); t++) query->weights[t] = -INFINITY;
    for (int t = seen_to(query, run); t < RUN_TOKENS; t++) query->weights[t] = -INFINITY;
    vec top = v_set(query->largest);
    UNROLL for (int t = 0; t < RUN_TOKENS; t += LANES) top = v_max(top, v_load(query->weights + t));
    const float largest = v_largest(top);
    vec total = v_load(query->total);
    if (largest > query->largest) {
        const vec shrink = v_exp(v_set(query->largest - largest));
        for (int d = 0; d < dim; d += LANES) v_store(query->out + d, v_mul(v_load(query->out + d), shrink));
        total = v_mul(total, shrink);
        query->largest = largest;
    }
    UNROLL for (int t = 0; t < RUN_TOKENS; t += LANES) {
        const vec weights = v_exp(v_sub(v_load(query->weights + t), v_set(largest)));
        v_store(query->weights + t, weights);
        total = v_add(total, weights);
    }
    v_store(query->total, total);
}

// Adds the values at the run's positions [from, to) to `vecs` vectors of each output.
INLINE void mix_vecs(KvType type, int count, int vecs, Query *queries, const Run *run, int d, int from, int to) {
    enum { GROUP_VECS = GROUP / LANES };
    float scaled[Q8_QUERIES][(TILE_VECS + 1) / GROUP_VECS][RUN_TOKENS];  // q8: the weights times each group's scales
    if (type == KV_Q8) {
        UNROLL for (int g = 0; g * GROUP_VECS < vecs; g++) UNROLL for (int page = 0; page < RUN_PAGES; page++) {
            const int t = page * PAGE_TOKENS;
            const vec scales = v_load_f16(kv_scales(run->pages[page] + run->values_at, run->dim, d / GROUP + g));
            PREFETCH(kv_scales(run->next[page] + run->values_at, run->dim, d / GROUP + g));
            UNROLL for (int i = 0; i < count; i++) v_store(scaled[i][g] + t, v_mul(v_load(queries[i].weights + t), scales));
        }
    }
    vec sums[Q8_QUERIES][TILE_VECS];
    UNROLL for (int i = 0; i < count; i++) UNROLL for (int v = 0; v < vecs; v++)
        sums[i][v] = v_load(queries[i].out + d + v * LANES);
    for (unsigned t = from; t < (unsigned)to; t++) {
        const int page = t / PAGE_TOKENS, at = t % PAGE_TOKENS * run->dim + d;
        UNROLL for (int v = 0; v < vecs; v++) {
            const vec values = load_kv(type, run->values[page], at + v * LANES);
            if (v % vecs_in_line(type) == 0) fetch_kv(type, run, page, run->values_at, at + v * LANES);
            UNROLL for (int i = 0; i < count; i++) {
                const float weight = type == KV_Q8 ? scaled[i][v / GROUP_VECS][t] : queries[i].weights[t];
                sums[i][v] = v_fma(values, v_set(weight), sums[i][v]);
            }
        }
    }
    UNROLL for (int i = 0; i < count; i++) UNROLL for (int v = 0; v < vecs; v++)
        v_store(queries[i].out + d + v * LANES, sums[i][v]);
}

INLINE void mix(KvType type, int count, Query *queries, const Run *run, int from, int to) {
    const int vecs = tile_vecs(count);
    int d = 0;
    for (; d + vecs * LANES <= run->dim; d += vecs * LANES) mix_vecs(type, count, vecs, queries, run, d, from, to);
    for (; d < run->dim; d += LANES) mix_vecs(type, count, 1, queries, run, d, from, to);
}

NOINLINE void mix_alone(KvType type, Query *query, const Run *run, int from, int to) {
    if (type == KV_Q8) mix(KV_Q8, 1, query, run, from, to);
    else if (type == KV_F16) mix(KV_F16, 1, query, run, from, to);
    else mix(KV_F32, 1, query, run, from, to);
}

// The queries come in order of position, and all see some of the run. A value that a query doesn't
// see is skipped, not weighted by zero: what lies past a sequence's end may be anything.
INLINE void attend_run(KvType type, int count, Query *queries, const Run *run) {
    const int to = seen_to(&queries[0], run), from = min_int(seen_from(&queries[count - 1], run), to);  // seen by all
    if (type == KV_Q8) score_q8(count, queries, run);
    else score(type, count, queries, run);
    for (int i = 0; i < count; i++) {
        update_softmax(&queries[i], run);
        if (seen_from(&queries[i], run) < from) mix_alone(type, &queries[i], run, seen_from(&queries[i], run), from);
    }
    mix(type, count, queries, run, from, to);
    for (int i = 1; i < count; i++) {
        const int own_from = seen_from(&queries[i], run), own_to = seen_to(&queries[i], run);
        if (own_to > to) mix_alone(type, &queries[i], run, own_from > to ? own_from : to, own_to);
    }
}

// Lays a page's keys out as values. Four perfect shuffles transpose a tile of 16 by 16, in loops that vectorize.
#define TRANSPOSE_KEYS(name, type)                                                           \
    NOINLINE void name(const type *keys, type *values, int dim) {                            \
        enum { TILE = LANES * PAGE_TOKENS };                                                 \
        for (int d = 0; d < dim; d += LANES) {                                               \
            type tiles[2][TILE];                                                             \
            memcpy(tiles[0], keys + d * PAGE_TOKENS, sizeof tiles[0]);                       \
            UNROLL for (int round = 0; round < 4; round++) {                                 \
                for (int i = 0; i < TILE / 2; i++) {                                         \
                    tiles[(round + 1) % 2][2 * i] = tiles[round % 2][i];                     \
                    tiles[(round + 1) % 2][2 * i + 1] = tiles[round % 2][TILE / 2 + i];      \
                }                                                                            \
            }                                                                                \
            for (int t = 0; t < PAGE_TOKENS; t++)                                            \
                memcpy(values + t * dim + d, tiles[0] + t * LANES, LANES * sizeof *values);  \
        }                                                                                    \
    }
TRANSPOSE_KEYS(transpose_levels, int8_t)
TRANSPOSE_KEYS(transpose_halves, uint16_t)
TRANSPOSE_KEYS(transpose_floats, float)

// Finds the values of the run's `p`th page. With `room`, they are its keys, and are copied there.
INLINE const char *values_of(KvType type, const Run *run, int p, char *room) {
    if (!room) return run->pages[p] + run->values_at;
    char *values = room + p * PAGE_TOKENS * run->dim * kv_item_bytes(type);
    if (type == KV_Q8) transpose_levels((const int8_t *)run->pages[p], (int8_t *)values, run->dim);
    else if (type == KV_F16) transpose_halves((const uint16_t *)run->pages[p], (uint16_t *)values, run->dim);
    else transpose_floats((const float *)run->pages[p], (float *)values, run->dim);
    return values;
}

INLINE void attend_runs(KvType type, const Attention *a, const Span *span, int kv_head, Query *queries, int count,
                        char *room) {
    const int length = queries[count - 1].end, last_page = (length - 1) / PAGE_TOKENS;
    const int first_page = queries[0].start / RUN_TOKENS * RUN_PAGES;
    Run run = {.first = first_page * PAGE_TOKENS, .dim = padded_dim(a), .cap = a->cap};
    run.values_at = room ? 0 : (int)kv_bytes(type, run.dim);
    for (; run.first < length; run.first += RUN_TOKENS) {
        const int last_run = run.first + RUN_TOKENS >= length;
        for (int p = 0; p < RUN_PAGES; p++) {
            const int page = run.first / PAGE_TOKENS + p;
            run.pages[p] = page_of(a, span, min_int(page, last_page), kv_head);
            run.values[p] = values_of(type, &run, p, room);
            run.next[p] = last_run ? page_of(a, span, min_int(first_page + p, last_page), min_int(kv_head + 1, a->kv_heads - 1))
                                   : page_of(a, span, min_int(page + RUN_PAGES, last_page), kv_head);
        }
        int i = 0, end = count;
        while (queries[i].end <= run.first) i++;
        while (queries[end - 1].start >= run.first + RUN_TOKENS) end--;
        if (type == KV_Q8 && tile_vecs(Q8_QUERIES) < TILE_VECS)
            for (; i + Q8_QUERIES <= end; i += Q8_QUERIES) attend_run(type, Q8_QUERIES, &queries[i], &run);
        for (; i + TILE_QUERIES <= end; i += TILE_QUERIES) attend_run(type, TILE_QUERIES, &queries[i], &run);
        if (type == KV_Q8 && TILE_QUERIES > 3 && end - i == 3) attend_run(type, 3, &queries[i], &run);
        else if (type == KV_Q8 && TILE_QUERIES > 2 && end - i == 2) attend_run(type, 2, &queries[i], &run);
        else for (; i < end; i++) attend_run(type, 1, &queries[i], &run);
    }
}

NOINLINE void attend_q8(const Attention *a, const Span *span, int kv_head, Query *queries, int count, char *room) {
    attend_runs(KV_Q8, a, span, kv_head, queries, count, room);
}

NOINLINE void attend_in(const Attention *a, const Span *span, int kv_head, Query *queries, int count, char *room) {
    if (a->kv_type == KV_Q8) attend_q8(a, span, kv_head, queries, count, room);
    else if (a->kv_type == KV_F16) attend_runs(KV_F16, a, span, kv_head, queries, count, room);
    else attend_runs(KV_F32, a, span, kv_head, queries, count, room);
}

// It is a function of its own so that only latent attention takes this much of the stack.
NOINLINE void attend_to_keys(const Attention *a, const Span *span, int kv_head, Query *queries, int count) {
    union { float floats[RUN_TOKENS * MAX_HEAD_DIM]; uint16_t halves[RUN_TOKENS * MAX_HEAD_DIM]; } room;
    attend_in(a, span, kv_head, queries, count, (char *)&room);
}

static void attend(const Attention *a, const Span *span, int kv_head, int first_query) {
    const int sharing = a->heads / a->kv_heads, count = min_int(ITEM_QUERIES, span->rows * sharing - first_query);
    Query queries[ITEM_QUERIES];
    float *outs[ITEM_QUERIES];
    for (int i = 0; i < count; i++) {
        const int row = (first_query + i) / sharing, head = kv_head * sharing + (first_query + i) % sharing;
        const size_t batch_row = span->first_row + row;
        const float *q = a->qkv + (batch_row * row_heads(a) + head) * a->head_dim;
        for (int d = 0; d < a->head_dim; d += LANES) {
            v_store(queries[i].q + d, v_mul(v_load_some(q + d, a->head_dim - d), v_set(a->scale)));
            v_store(queries[i].out + d, v_set(0));
        }
        v_store(queries[i].total, v_set(0));
        queries[i].largest = a->sinks ? a->sinks[head] : -INFINITY;
        if (a->sinks) queries[i].total[0] = 1;
        queries[i].end = span->position + row + 1;
        queries[i].start = a->window && queries[i].end > a->window ? queries[i].end - a->window : 0;
        outs[i] = a->out + (batch_row * a->heads + head) * a->head_dim;
    }
    if (a->keys_are_values) attend_to_keys(a, span, kv_head, queries, count);
    else attend_in(a, span, kv_head, queries, count, NULL);
    for (int i = 0; i < count; i++) {
        const vec total = v_set(v_sum(v_load(queries[i].total)));
        for (int d = 0; d < a->head_dim; d += LANES)
            v_store_some(outs[i] + d, v_div(v_load(queries[i].out + d), total), a->head_dim - d);
    }
}
