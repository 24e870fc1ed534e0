// The formats whose levels come from a table.
#ifndef RINGLET_TABLES_H
#define RINGLET_TABLES_H

#include "formats.h"

enum { EXPANDED_BYTES = 2 * PANEL + SUPER_GROUPS * (2 * PANEL + PANEL * GROUP) };

extern int8_t level_tables[EXPANDED - IQ4_NL][MAX_TABLE_BYTES];

static inline const int8_t *table_of(Format format) { return level_tables[format - IQ4_NL]; }

// Writes some outputs of a grid format's super-group into EXPANDED_BYTES: a header and the blocks under it.
void expand_grid(Format format, const uint8_t *stored, int first_output, int end_output, uint8_t *expanded);

#endif
